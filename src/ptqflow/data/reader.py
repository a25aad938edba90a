"""One calibration data reader for every model."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ptqflow.data.checks import without_nan
from ptqflow.data.loader import Loader
from ptqflow.data.recipe import RecipeSource, load_recipe
from ptqflow.data.samples import Arrays, Samples
from ptqflow.data.sources import read_source
from ptqflow.data.supply import Run
from ptqflow.graph.feeding import fed_ports
from ptqflow.graph.files import ModelSource, load_model
from ptqflow.graph.signature import Port

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadOptions:
    # A RecipeSource, which load_recipe checks.
    recipe: Any = None
    normalized: bool = True
    skip_broken: bool = False

    def loader(self, ports: list[Port], limit: int | None = None, run: Run | None = None) -> Loader:
        recipe = None if self.recipe is None else load_recipe(self.recipe)
        return Loader(
            ports,
            recipe,
            self.normalized,
            self.skip_broken,
            limit=limit,
            recipe_origin="argument",
            run=run,
        )


class CalibrationReader:
    """Reads a data source once, checks it against the model's inputs, and feeds it.

    `source` is a folder, list file or glob of pictures, arrays or raw dumps; an array or a dict of
    them; an iterable of arrays, tuples, dicts or (input, label) pairs; or another reader.

    Pictures need a `recipe`: a name, a YAML file or a dict of fields. With `normalized=False`,
    arrays and dumps are raw pixels and go through the recipe too.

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
        self._ports = fed_ports(load_model(model))
        self._recipe = None if recipe is None else load_recipe(recipe)
        self._samples = read_samples(
            self._ports, source, ReadOptions(recipe, normalized, skip_broken), "calibration"
        )
        self._range = range(len(self._samples))
        self.rewind()

    def get_next(self) -> Arrays | None:
        """The next run's inputs by name, or None at the end."""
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


def read_samples(
    ports: list[Port],
    source: Any,
    options: ReadOptions,
    role: str,
    limit: int | None = None,
    run: Run | None = None,
) -> Samples:
    if isinstance(source, Samples):
        return source
    if isinstance(source, CalibrationReader):
        # Ready arrays with another recipe are read again, to be compared with it.
        same = options.recipe is None or load_recipe(options.recipe) == source._recipe
        if source._ports == ports and (same or source._samples.scaling):
            if not same:
                log.warning("The recipe is not applied: the reader has applied its own.")
            return source._samples if limit is None else source._samples.at_most(limit)
        source = iter(source)
    return without_nan(read_source(source, options.loader(ports, limit, run), role), role)
