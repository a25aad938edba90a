"""Read files and Python objects into checked batches for one model, in a single pass."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ptqflow.data.arrays.source import ArraySource
from ptqflow.data.audio import AudioSource
from ptqflow.data.checks import holds_nan, report_broken, without_nan
from ptqflow.data.entries import Entry
from ptqflow.data.feeding import batching, supply
from ptqflow.data.images.source import ImageSource, no_recipe
from ptqflow.data.images.video import VideoSource
from ptqflow.data.model_config.auto import AutoRecipe, auto_recipe
from ptqflow.data.samples import Batch, Frame, Samples
from ptqflow.data.source import FunctionSource, ReadContext, Source
from ptqflow.data.texts.source import TextSource, text_port
from ptqflow.utils.errors import InputError
from ptqflow.utils.parallel import ordered_map
from ptqflow.utils.progress import expect_samples, progress, step

# The reader for each `Entry.kind`.
SOURCES: dict[str, type[Source]] = {
    "images": ImageSource,
    "videos": VideoSource,
    "arrays": ArraySource,
    "raw dumps": ArraySource,
    "sounds": AudioSource,
    "texts": TextSource,
}


@dataclasses.dataclass
class Loader(ReadContext):
    # The error from reading the model's config files. It is raised only if the data needs a recipe.
    recipe_error: InputError | None = None
    # If the samples are requests to a folder's pipeline, its `ModelFolder.kind`.
    folder_kind: str | None = None

    @property
    def takes_text(self) -> bool:
        return not self.function and text_port(self.ports) is not None

    def source(self, entries: list[Entry]) -> Source:
        self.check_recipe(entries[0].kind)
        return FunctionSource(self) if self.function else SOURCES[entries[0].kind](self)

    def check_recipe(self, kind: str) -> None:
        """Refuse data that needs a recipe if there is none. Preprocessed arrays need none."""
        if self.function or (SOURCES[kind] is ArraySource and self.normalized):
            return
        if self.recipe_error:
            raise self.recipe_error
        if self.uses_recipe(kind) and (self.recipe is None or self.recipe_origin == "default"):
            raise no_recipe(self.ports, self.model_config, self.recipe is None)

    def with_auto(self, auto: AutoRecipe) -> "Loader":
        loader = dataclasses.replace(self, ports=self.accepted, recipe=auto.recipe)
        loader.recipe_origin = "argument" if auto.is_for_images else "default"
        loader.recipe_error, loader.is_auto = auto.error, auto.origin is not None
        return loader

    def uses_recipe(self, kind: str) -> bool:
        """Tell whether data of this kind is pixels, which go through the recipe."""
        if self.function:
            return False
        is_raw = SOURCES[kind] is ArraySource and not self.normalized
        return is_raw or kind in ("images", "videos")

    def expand(self, entries: list[Entry], as_running_text: bool = False) -> list[Entry]:
        if self.streams:
            entries = sorted(entries, key=lambda entry: _natural_order(entry.name))
        return self.source(entries).expand(entries, as_running_text)

    def store_entries(
        self, entries: list[Entry], folder: Path | None = None, role: str | None = None
    ) -> Samples:
        """Read and store the entries. If `role` (the split's name) is given, drop NaN samples."""
        step("Reading the data")
        entries = entries[: self.limit]
        source = self.source(entries)
        multi_row_files = {entry.path for entry in entries if entry.row}

        def attempt(entry: Entry) -> Batch | InputError:
            try:
                batch = source.load(entry)
            except InputError as error:
                return error
            # In a stateful model's data, the first row of a multi-row file starts a new sequence.
            starts = self.streams and not entry.row and entry.path in multi_row_files
            return dataclasses.replace(batch, frame=Frame(0, 0, {})) if starts else batch

        def loaded() -> Iterator[Batch]:
            results, broken = ordered_map(attempt, entries, None if source.is_parallel else 1), []
            for result in progress(results, "Reading", len(entries)):
                if isinstance(result, InputError):
                    broken.append(result.with_traceback(None))
                else:
                    yield result
            report_broken(broken, len(entries), self.skip_broken)

        return self._store(loaded(), source, folder, role)

    def store_items(self, items: Iterable[Any], stacked: bool, role: str | None = None) -> Samples:
        """Read and store arrays. If `stacked`, an item's first axis runs over samples."""
        step("Reading the data")
        self.check_recipe("arrays")
        source = ArraySource(self)
        taken = itertools.islice(source.load_items(items, stacked), self.limit)
        return self._store(taken, source, None, role)

    def _store(
        self, samples: Iterable[Batch], source: Source, folder: Path | None, role: str | None
    ) -> Samples:
        usable = without_nan(samples, role, self._accepts_nan) if role else samples
        decoder = self._decoder()
        batches = (dataclasses.replace(batch, decoder=decoder) for batch in self._complete(usable))
        stored = Samples.write(batches, source.scaling, folder)
        source.conclude(stored)
        expect_samples(role, len(stored))
        return stored

    def _decoder(self) -> str | None:
        """A detector's decoder: the recipe's, or else the one that Ultralytics' metadata gives."""
        decoder = self.recipe.decoder if self.recipe else "none"
        if decoder == "none" and self.model_config.metadata("names"):
            decoder = auto_recipe(self.model_config, {}).recipe.decoder
        return None if decoder == "none" else decoder

    def _accepts_nan(self, sample: Batch) -> bool:
        run, batches = self.run, self._complete([sample])
        return run is not None and not any(holds_nan(run(b.feed, b.names[0])) for b in batches)

    def _complete(self, samples: Iterable[Batch]) -> Iterator[Batch]:
        """Join samples into batches, and add the inputs that the data leaves out."""
        if not any(port.role for port in self.accepted):
            return batching.fill_batches(samples, self.ports)
        groups = itertools.groupby(samples, lambda sample: self.ports_of(sample.feed))
        filled = (batching.fill_batches(group, ports) for ports, group in groups)
        return supply.supplied(itertools.chain.from_iterable(filled), self.ports, self.run)


def _natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts frame 2 before frame 10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]
