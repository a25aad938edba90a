"""Turn files and Python objects into checked batches for one model, in one pass over them."""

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
from ptqflow.data.images.source import ImageSource
from ptqflow.data.images.suggestions import no_recipe
from ptqflow.data.model_config.auto import AutoRecipe
from ptqflow.data.samples import Batch, Frame, Samples
from ptqflow.data.source import FunctionSource, ReadContext, Source
from ptqflow.data.texts.source import TextSource, text_port
from ptqflow.utils.errors import InputError
from ptqflow.utils.parallel import ordered_map
from ptqflow.utils.progress import progress

# By an entry's kind.
SOURCES: dict[str, type[Source]] = {
    "images": ImageSource,
    "arrays": ArraySource,
    "raw dumps": ArraySource,
    "sounds": AudioSource,
    "texts": TextSource,
}


@dataclasses.dataclass
class Loader(ReadContext):
    # Why the model's files give no recipe, if they are there and cannot be followed.
    recipe_error: InputError | None = None

    @property
    def takes_text(self) -> bool:
        return not self.function and text_port(self.ports) is not None

    def source(self, entries: list[Entry]) -> Source:
        self.check_recipe(entries[0].kind)
        return FunctionSource(self) if self.function else SOURCES[entries[0].kind](self)

    def check_recipe(self, kind: str) -> None:
        """Only ready arrays and the user's own function can do without the model's files."""
        if self.function or (SOURCES[kind] is ArraySource and self.normalized):
            return
        if self.recipe_error:
            raise self.recipe_error
        is_pixels = SOURCES[kind] in (ImageSource, ArraySource)
        if is_pixels and (self.recipe is None or self.recipe_origin == "default"):
            raise no_recipe(self.ports, self.model_config, self.recipe is None)

    def with_auto(self, auto: AutoRecipe) -> "Loader":
        return dataclasses.replace(
            self,
            ports=self.accepted,
            recipe=auto.recipe,
            recipe_origin="argument" if auto.is_for_images else "default",
            recipe_error=auto.error,
            is_auto=auto.origin is not None,
        )

    def uses_recipe(self, entries: list[Entry]) -> bool:
        """Whether they are pixels."""
        return self.source(entries).scaling is not None

    def expand(self, entries: list[Entry], as_running_text: bool = False) -> list[Entry]:
        """One entry for each sample in files that hold several."""
        if self.streams:
            entries = sorted(entries, key=lambda entry: _counting_order(entry.name))
        return self.source(entries).expand(entries, as_running_text)

    def store_entries(
        self, entries: list[Entry], folder: Path | None = None, role: str | None = None
    ) -> Samples:
        """With a `role`, samples whose NaN reaches the outputs are left out."""
        entries = entries[: self.limit]
        source, several = self.source(entries), {entry.path for entry in entries if entry.row}

        def attempt(entry: Entry) -> Batch | InputError:
            try:
                batch = source.load(entry)
            except InputError as error:
                return error
            # The rows of one file are a sequence. Single frames go on from the one before.
            starts = self.streams and not entry.row and entry.path in several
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
        self.check_recipe("arrays")
        source = ArraySource(self)
        taken = itertools.islice(source.load_items(items, stacked), self.limit)
        return self._store(taken, source, None, role)

    def _store(
        self, samples: Iterable[Batch], source: Source, folder: Path | None, role: str | None
    ) -> Samples:
        sound = without_nan(samples, role, self._gives_numbers) if role else samples
        stored = Samples.write(self._complete(sound), source.scaling, folder)
        source.conclude(stored)
        return stored

    def _gives_numbers(self, sample: Batch) -> bool:
        """Whether the float model's outputs for a sample are free of NaN."""
        run, batches = self.run, self._complete([sample])
        return run is not None and not any(holds_nan(run(b.feed, b.names[0])) for b in batches)

    def _complete(self, samples: Iterable[Batch]) -> Iterator[Batch]:
        if any(port.role for port in self.accepted):
            alike = itertools.groupby(samples, lambda sample: self.given(sample.feed))
            joined = (batch for ports, own in alike for batch in batching.fill_batches(own, ports))
            return supply.supplied(joined, self.ports, self.run)
        return batching.fill_batches(samples, self.ports)


def _counting_order(name: str) -> list[tuple[str, int]]:
    """So that frame 2 comes before frame 10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]
