"""The library's calibration data reader, and the options for reading data."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ptqflow.data.facts import DataFacts
from ptqflow.data.feeding.supply import Run
from ptqflow.data.loader import Loader
from ptqflow.data.model_config.auto import auto_recipe, is_auto
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import NON_IMAGE_FIELDS, RecipeSource, load_recipe
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph.feeding import fed_ports
from ptqflow.graph.files import ModelSource, load_model
from ptqflow.tasks.datasets.sources import read_source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadOptions:
    # A RecipeSource, which load_recipe checks.
    recipe: Any = None
    normalized: bool = True
    skip_broken: bool = False

    def loader(self, model: ir.Model, source: ModelSource | None, run: Run | None = None) -> Loader:
        """Make the loader for a model. Its config files are looked for beside `source`."""
        config, recipe = ModelConfig(source, model), self.recipe
        # If no field concerns images, the model's config files supply those fields.
        is_partial = isinstance(recipe, Mapping) and recipe.keys() <= set(NON_IMAGE_FIELDS)
        is_named = not (recipe is None or is_auto(recipe) or is_partial)
        loader = Loader(
            fed_ports(model),
            load_recipe(recipe) if is_named else None,
            self.normalized,
            self.skip_broken,
            recipe_origin="argument",
            run=run,
            model_config=config,
        )
        if is_named or recipe is None:
            return loader
        return loader.with_auto(auto_recipe(config, recipe if is_partial else {}))


class CalibrationReader:
    """Reads a data source once, checks it against the model's inputs, and feeds it.

    `source` is a folder, list file or glob of images, recordings, texts, arrays or raw dumps; an
    array or a dict of them; an iterable of texts, arrays, tuples, dicts or (input, label) pairs; or
    another reader.

    Images need a `recipe`: "auto" for the one that the model's files describe, a name, a YAML
    file or a dict of fields. With `normalized=False`, arrays and dumps are raw pixels and go
    through the recipe too.

    ONNX Runtime's `quantize_static` takes this as its `calibration_data_reader`.
    """

    def __init__(
        self,
        model: ModelSource,
        source: Any,
        recipe: RecipeSource | None = None,
        *,
        normalized: bool = True,
        skip_broken: bool = False,
    ) -> None:
        loader = ReadOptions(recipe, normalized, skip_broken).loader(load_model(model), model)
        self._ports, self._recipe = loader.accepted, loader.recipe
        self._samples, self._facts = read_samples(source, loader, "calibration")
        self._range = range(len(self._samples))
        self.rewind()

    def get_next(self) -> Arrays | None:
        """Return the next run's inputs by name, or None at the end."""
        index = next(self._remaining, None)
        return None if index is None else self._samples[index].feed

    def rewind(self) -> None:
        self._remaining = iter(self._range)

    def set_range(self, start_index: int, end_index: int) -> None:
        """Feed only these runs, as ONNX Runtime's strided calibration asks."""
        self._range = range(len(self))[start_index:end_index]
        self.rewind()

    def __len__(self) -> int:
        """The number of runs."""
        return len(self._samples)

    def __iter__(self) -> Iterator[Arrays]:
        return (batch.feed for batch in self._samples)


def read_samples(source: Any, loader: Loader, role: str) -> tuple[Samples, DataFacts]:
    """Read any data source. A reader's samples are reused if they suit this loader."""
    if isinstance(source, Samples):
        return source, DataFacts()
    if isinstance(source, CalibrationReader):
        samples, limit = source._samples, loader.limit
        # Preprocessed arrays are read again under another recipe, to be checked against it.
        same = loader.recipe in (None, source._recipe)
        if source._ports == loader.accepted and (same or samples.scaling):
            if not same:
                log.warning("The recipe is not applied: the reader has applied its own.")
            return samples if limit is None else samples.at_most(limit), source._facts
        source = iter(source)
    return read_source(source, loader, role)
