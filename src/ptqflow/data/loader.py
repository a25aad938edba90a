"""Turn files and Python objects into checked batches for one model."""

import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ptqflow.base.errors import InputError, listing
from ptqflow.base.parallel import ordered_map
from ptqflow.base.progress import progress
from ptqflow.data import batching, feeds, raw, supply
from ptqflow.data.arrays import open_arrays, read_dump
from ptqflow.data.boxes import Boxes
from ptqflow.data.checks import report_broken
from ptqflow.data.depth import Brightest, check_depth
from ptqflow.data.entries import Entry
from ptqflow.data.images import read_picture
from ptqflow.data.recipe import Recipe
from ptqflow.data.samples import Arrays, Batch, Frame, Samples
from ptqflow.data.scale_checks import Extent, RecipeOrigin, Remark, check_raw, check_ready
from ptqflow.data.transform import Transform
from ptqflow.graph.signature import Port

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Seen:
    """What one source's samples show only together."""

    extent: Extent = dataclasses.field(default_factory=Extent)
    deep: list[Brightest] = dataclasses.field(default_factory=list)
    # Pictures of another size than their boxes state.
    scaled: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Loader:
    ports: list[Port]
    recipe: Recipe | None = None
    # Whether arrays and dumps are the model's inputs as they are, or pixels for the recipe.
    normalized: bool = True
    skip_broken: bool = False
    # The user's own way from a file to a sample.
    function: Callable[[Path], Any] | None = None
    # No sample past this many is read.
    limit: int | None = None
    recipe_origin: RecipeOrigin = "settings"
    # The float model, for the states and caches that the data leaves out.
    run: supply.Run | None = None

    def __post_init__(self) -> None:
        self._accepted, self.ports = self.ports, [p for p in self.ports if p.role != "pinned"]
        self.streams = any(port.role == "state" for port in self.ports)
        self._open = functools.lru_cache(2)(self._open_file)
        self._said: set[Remark] = set()

    @functools.cached_property
    def transform(self) -> Transform:
        if self.recipe is None:
            raise InputError(
                "Pictures and raw pixels need a recipe, to know their size, mean and std.\n"
                "Choose one, such as recipe='imagenet', or give arrays that are ready for "
                "the model."
            )
        return Transform(self.recipe, self.ports)

    @functools.cached_property
    def _dump_layout(self) -> str:
        """Nothing in a dump shows its layout, so the assumption is said aloud."""
        recipe = self.transform.recipe
        if recipe.dump_layout == "auto":
            log.warning(
                "Taking the dumps' pixels as %s, like the model. Set dump_layout.", recipe.layout
            )
        return recipe.layout if recipe.dump_layout == "auto" else recipe.dump_layout

    def uses_recipe(self, entries: list[Entry]) -> bool:
        return not self.function and (entries[0].kind == "pictures" or not self.normalized)

    def expand(self, entries: list[Entry]) -> list[Entry]:
        """One entry for each sample in files that hold several."""
        if self.streams:
            entries = sorted(entries, key=lambda entry: _counting_order(entry.name))
        if self.function or entries[0].kind != "arrays":
            return entries
        expanded, broken = [], []
        for entry in entries:
            try:
                arrays, labels = self._open(entry.path)
                rows = self._rows(arrays, str(entry.path), stacked=len(entries) == 1)
            except InputError as error:
                broken.append(error)
                continue
            for row, label in zip(rows, _spread(labels, len(rows)), strict=True):
                own = label if entry.label is None else entry.label
                expanded.append(dataclasses.replace(entry, row=row, label=own))
        report_broken(broken, len(entries), self.skip_broken)
        if not expanded:
            raise InputError(f"{entries[0].path} holds no samples.\nSave at least one in it.")
        return expanded

    def store_entries(self, entries: list[Entry], folder: Path | None = None) -> Samples:
        entries = entries[: self.limit]
        scaling = self.transform.scaling if self.uses_recipe(entries) else None
        seen, several = _Seen(), {entry.path for entry in entries if entry.row}

        def attempt(entry: Entry) -> Batch | InputError:
            try:
                return self._marked(
                    self._load(entry, seen), not entry.row and entry.path in several
                )
            except InputError as error:
                return error

        def loaded() -> Iterator[Batch]:
            # Decoding gains from threads. A user's function may not be safe on them.
            workers = None if entries[0].kind == "pictures" and not self.function else 1
            broken = []
            for result in progress(ordered_map(attempt, entries, workers), "Reading", len(entries)):
                if isinstance(result, InputError):
                    broken.append(result.with_traceback(None))
                else:
                    yield result
            report_broken(broken, len(entries), self.skip_broken)

        samples = Samples.write(self._complete(loaded()), scaling, folder)
        if seen.deep:
            check_depth(seen.deep, self.transform.recipe.bit_depth)
        if seen.scaled:
            log.warning(
                "%d pictures have another size than their labels state, so their boxes are scaled "
                "with them: %s.",
                len(seen.scaled),
                listing(sorted(seen.scaled), 3),
            )
        if entries[0].kind != "pictures" and not self.function:
            self._check_scale(samples, seen.extent)
        return samples

    def store_items(self, items: Iterable[Any], stacked: bool) -> Samples:
        extent = Extent()

        def loaded() -> Iterator[Batch]:
            for number, item in enumerate(items):
                name = "The data" if stacked else f"Sample {number}"
                arrays, labels = feeds.unpack(item, self._accepted, name)
                rows = self._rows(arrays, name, stacked)
                for row, label in zip(rows, _spread(labels, len(rows)), strict=True):
                    own = name if len(rows) == 1 else f"{name}[{row}]"
                    batch = self._sample(arrays, row, own, label, extent)
                    yield self._marked(batch, not row and len(rows) > 1)

        scaling = None if self.normalized else self.transform.scaling
        taken = itertools.islice(loaded(), self.limit)
        samples = Samples.write(self._complete(taken), scaling)
        self._check_scale(samples, extent)
        return samples

    def _marked(self, batch: Batch, starts: bool) -> Batch:
        """The rows of one file or item are a sequence. Single frames go on from the one before."""
        return (
            dataclasses.replace(batch, frame=Frame(0, 0, {})) if starts and self.streams else batch
        )

    def _complete(self, samples: Iterable[Batch]) -> Iterator[Batch]:
        if any(port.role for port in self.ports):
            alike = itertools.groupby(samples, lambda sample: self._given(sample.feed))
            joined = (batch for ports, own in alike for batch in batching.fill_batches(own, ports))
            return supply.supplied(joined, self.ports, self.run)
        return batching.fill_batches(samples, self.ports)

    def _given(self, arrays: Arrays) -> list[Port]:
        """The ports of these arrays. A decoder of single tokens is given whole texts."""
        ports = [port for port in self.ports if port.name in arrays]
        if supply.takes_one_token(self.ports) and not any(port.source for port in ports):
            return [dataclasses.replace(p, shape=p.shape and (*p.shape[:-1], "?")) for p in ports]
        return ports

    def _load(self, entry: Entry, seen: _Seen) -> Batch:
        name = entry.name if entry.row is None else f"{entry.name}[{entry.row}]"
        label = entry.label
        if entry.kind == "pictures" and not self.function:
            picture, brightest = read_picture(entry.path, self.transform.recipe.bit_depth)
            if brightest:
                seen.deep.append(brightest)
            pixels, geometry = self.transform.apply(picture)
            if isinstance(label, Boxes):
                boxes, label = label, label.placed(geometry, name)
                if boxes.is_for_another_size(geometry):
                    seen.scaled.append(name)
            return Batch({self.transform.port.name: pixels}, [name], [label])
        if isinstance(label, Boxes):
            raise InputError(
                f"{name} has boxes, which only a recipe can place.\nGive pictures and a recipe."
            )
        if self.function:
            arrays, _ = feeds.unpack(self.function(entry.path), self._accepted, name)
            return self._checked(arrays, None, name, label)
        arrays = (
            self._open(entry.path)[0] if entry.kind == "arrays" else self._read_dump(entry.path)
        )
        return self._sample(arrays, entry.row, name, label, seen.extent)

    def _open_file(self, path: Path) -> tuple[Arrays, np.ndarray | None]:
        content = open_arrays(path)
        if isinstance(content, Mapping) and all(key.startswith("arr_") for key in content):
            return feeds.unpack(tuple(content.values()), self._accepted, str(path))
        if (
            isinstance(content, Mapping)
            and len(content) == sum(not p.role for p in self.ports) == 1
        ):
            content = next(iter(content.values()))
        return feeds.unpack(content, self._accepted, str(path))

    def _read_dump(self, path: Path) -> Arrays:
        port = self.ports[0]
        shape = (1, *port.shape[1:]) if port.shape else ("?",)
        if not self.normalized and (size := self.transform.recipe.size):
            planar, channels = self._dump_layout == "nchw", self.transform.recipe.channels
            shape = (1, channels, *size) if planar else (1, *size, channels)
        fixed = tuple(length for length in shape if isinstance(length, int))
        if len(self.ports) > 1 or fixed != shape:
            raise InputError(
                f"{path} has no header, so it fits only one input of a fixed size, not "
                f"{listing(self.ports)}.\nSave the samples as .npy or .npz."
            )
        dtypes = [port.dtype] if self.normalized else ["uint8", "float32"]
        if not self.normalized and self.transform.recipe.bit_depth:
            dtypes.append("uint16")
        return {port.name: read_dump(path, port, fixed, dtypes)}

    def _rows(self, arrays: Arrays, name: str, stacked: bool) -> list[int | None]:
        if self.normalized:
            count = batching.count_rows(arrays, self._given(arrays), name, stacked or self.streams)
        else:
            count = raw.count_pictures(arrays[self.transform.port.name], self.transform.recipe)
        return [None] if count is None else list(range(count))

    def _sample(
        self, arrays: Arrays, row: int | None, name: str, label: Any, extent: Extent
    ) -> Batch:
        if self.normalized:
            batch = self._checked(arrays, row, name, label)
            if self.recipe and len(self.ports) == 1:
                extent.add(batch.feed[self.ports[0].name])
            return batch
        key, recipe = self.transform.port.name, self.transform.recipe
        picture = raw.take_picture(arrays[key], row, recipe, name)
        pixels, _ = self.transform.fit(raw.as_pixels(picture, recipe, name))
        extent.add(picture)
        return Batch({key: pixels}, [name], [label])

    def _checked(self, arrays: Arrays, row: int | None, name: str, label: Any) -> Batch:
        ports = self._given(arrays)
        sample = batching.take_row(arrays, ports, row)
        batch = batching.as_batch(sample, ports, name, label, arrays)
        # A copy, because a generator may fill the same buffer again while this waits for a batch.
        feed = {p.name: np.array(feeds.with_dtype(sample[p.name], p, name)) for p in ports}
        return dataclasses.replace(batch, feed=feed)

    def _check_scale(self, samples: Samples, extent: Extent) -> None:
        """Compare arrays' values with what they are said to be."""
        if self.recipe is None or not len(samples):
            return
        if self.normalized:
            feed = list(samples[0].feed.values())
            remark = check_ready(extent, feed, self.recipe, self.recipe_origin)
        else:
            remark = check_raw(extent, self.transform.recipe)
        if remark and remark not in self._said:
            self._said.add(remark)
            log.log(*remark)


def _counting_order(name: str) -> list[tuple[str, int]]:
    """So that frame 2 comes before frame 10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def _spread(labels: np.ndarray | None, count: int) -> list[int | None]:
    return list(labels.tolist()) if labels is not None and len(labels) == count else [None] * count
