"""Turn files and Python objects into checked batches for one model."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ptqflow.base.errors import InputError, listing
from ptqflow.base.parallel import ordered_map
from ptqflow.base.progress import progress
from ptqflow.data import batching, feeds
from ptqflow.data.arrays import open_arrays, read_dump
from ptqflow.data.boxes import Boxes
from ptqflow.data.entries import Entry
from ptqflow.data.images import read_image
from ptqflow.data.recipe import Recipe
from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.data.transform import Transform
from ptqflow.graph.signature import Port, describe

log = logging.getLogger(__name__)

MOST_LISTED = 200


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

    def __post_init__(self) -> None:
        self._open = functools.lru_cache(2)(self._open_file)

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
        self._report(broken, len(entries))
        if not expanded:
            raise InputError(f"{entries[0].path} holds no samples.\nSave at least one in it.")
        return expanded

    def store_entries(self, entries: list[Entry], folder: Path | None = None) -> Samples:
        entries = entries[: self.limit]
        scaling = self.transform.scaling if self.uses_recipe(entries) else None

        def attempt(entry: Entry) -> Batch | InputError:
            try:
                return self._load(entry)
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
            self._report(broken, len(entries))

        return Samples.write(batching.fill_batches(loaded(), self.ports), scaling, folder)

    def store_items(self, items: Iterable[Any], stacked: bool) -> Samples:
        def loaded() -> Iterator[Batch]:
            for number, item in enumerate(items):
                name = "The data" if stacked else f"Sample {number}"
                arrays, labels = feeds.unpack(item, self.ports, name)
                rows = self._rows(arrays, name, stacked)
                for row, label in zip(rows, _spread(labels, len(rows)), strict=True):
                    yield self._sample(
                        arrays, row, name if len(rows) == 1 else f"{name}[{row}]", label
                    )

        scaling = None if self.normalized else self.transform.scaling
        taken = itertools.islice(loaded(), self.limit)
        return Samples.write(batching.fill_batches(taken, self.ports), scaling)

    def _load(self, entry: Entry) -> Batch:
        name = entry.name if entry.row is None else f"{entry.name}[{entry.row}]"
        label = entry.label
        if entry.kind == "pictures" and not self.function:
            pixels, geometry = self.transform.apply(read_image(entry.path))
            label = label.placed(geometry) if isinstance(label, Boxes) else label
            return Batch({self.transform.port.name: pixels}, [name], [label])
        if isinstance(label, Boxes):
            raise InputError(
                f"{name} has boxes, which only a recipe can place.\nGive pictures and a recipe."
            )
        if self.function:
            arrays, _ = feeds.unpack(self.function(entry.path), self.ports, name)
            return self._checked(arrays, None, name, label)
        arrays = (
            self._open(entry.path)[0] if entry.kind == "arrays" else self._read_dump(entry.path)
        )
        return self._sample(arrays, entry.row, name, label)

    def _open_file(self, path: Path) -> tuple[Arrays, np.ndarray | None]:
        content = open_arrays(path)
        if isinstance(content, Mapping) and all(key.startswith("arr_") for key in content):
            return feeds.unpack(tuple(content.values()), self.ports, str(path))
        if isinstance(content, Mapping) and len(content) == len(self.ports) == 1:
            content = next(iter(content.values()))
        return feeds.unpack(content, self.ports, str(path))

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
        return {port.name: read_dump(path, port, fixed, dtypes)}

    def _rows(self, arrays: Arrays, name: str, stacked: bool) -> list[int | None]:
        if self.normalized:
            count = batching.count_rows(arrays, self.ports, name, stacked)
        else:
            pixels = arrays[self.transform.port.name]
            several = pixels.ndim == 4 or (pixels.ndim == 3 and not self._channel_axes(pixels))
            count = len(pixels) if several else None
        return [None] if count is None else list(range(count))

    def _sample(self, arrays: Arrays, row: int | None, name: str, label: Any) -> Batch:
        if self.normalized:
            return self._checked(arrays, row, name, label)
        given = arrays[self.transform.port.name]
        pixels = given[row or 0] if row is not None or given.ndim == 4 else given
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        if pixels.ndim != 3 or not (axes := self._channel_axes(pixels)):
            raise InputError(
                f"{name} is {describe(given.shape, given.dtype)}, which is no picture of "
                f"{self.transform.recipe.channels} channels.\nCheck the recipe's color."
            )
        picture = np.moveaxis(pixels, axes[0], -1)
        picture = np.ascontiguousarray(
            picture, np.uint8 if picture.dtype == np.uint8 else np.float32
        )
        return Batch({self.transform.port.name: self.transform.fit(picture)[0]}, [name], [label])

    def _channel_axes(self, pixels: np.ndarray) -> list[int]:
        """Where a picture's channels may be, the model's own layout first."""
        recipe = self.transform.recipe
        axes = (0, 2) if recipe.layout == "nchw" else (2, 0)
        return [axis for axis in axes if pixels.shape[axis] == recipe.channels]

    def _checked(self, arrays: Arrays, row: int | None, name: str, label: Any) -> Batch:
        sample = batching.take_row(arrays, self.ports, row)
        batch = batching.as_batch(sample, self.ports, name, label, arrays)
        # A copy, because a generator may fill the same buffer again while this waits for a batch.
        feed = {p.name: np.array(feeds.with_dtype(sample[p.name], p, name)) for p in self.ports}
        return dataclasses.replace(batch, feed=feed)

    def _report(self, broken: list[InputError], total: int) -> None:
        if not broken:
            return
        causes = [str(error).partition("\n")[0] for error in broken]
        cure = str(broken[0]).partition("\n")[2]
        if len(broken) == total:
            others = f" None of the other {total - 1} can be used either." if total > 1 else ""
            raise InputError(f"{causes[0]}{others}\n{cure}")
        lines = "".join(f"\n  {cause}" for cause in causes[:MOST_LISTED])
        lines += f"\n  and {len(causes) - MOST_LISTED} more" if len(causes) > MOST_LISTED else ""
        if not self.skip_broken:
            raise InputError(
                f"{len(broken)} of {total} samples cannot be used:{lines}\n"
                f"{cure} To go on without them, set skip_broken to true."
            )
        log.warning("Skipping %d of %d samples:%s", len(broken), total, lines)


def _spread(labels: np.ndarray | None, count: int) -> list[int | None]:
    return list(labels.tolist()) if labels is not None and len(labels) == count else [None] * count
