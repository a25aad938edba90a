"""The float model's outputs, computed on demand or read from a cache on disk."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from ptqflow.core.parts import Origins
from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.graph.files import load_model
from ptqflow.graph.indices import index_outputs
from ptqflow.graph.origins import SUFFIX, with_origins
from ptqflow.runtime.observe import predict

# Trades disk space against time: outputs beyond this limit are recomputed for each comparison.
MAX_KEPT_BYTES = 128_000_000
# Up to this many batches are held in memory, to group each output's channels by their magnitude.
LOOKAHEAD_BATCHES = 8


class _TracedModel(NamedTuple):
    # For an output that joins several tensors, this model has an extra output, named with SUFFIX,
    # which says from which tensor each element came.
    model: ir.Model | Path
    joined_tensors: dict[str, list[str]]
    index_outputs: set[str]


class Baseline:
    """Yields two dicts for each batch: the float outputs, and their elements' origins.

    An output whose elements all have the same origin is missing from the second dict.
    """

    def __init__(self, model: ir.Model | Path, samples: Samples) -> None:
        self._source, self._samples = model, samples
        self.kept: Samples | None = None
        # Filled in when iteration starts.
        self.origins = Origins({}, [])

    def keep(self, folder: Path | None = None) -> Samples:
        """Cache the first outputs, up to MAX_KEPT_BYTES, in `folder` or in a temporary file."""

        def within_limit() -> Iterator[Batch]:
            room = MAX_KEPT_BYTES
            for arrays in self._runs():
                room -= _size(arrays)
                if room < 0:
                    return
                yield Batch(arrays, [], [])

        self.kept = Samples.write(within_limit(), folder=folder)
        return self.kept

    def __iter__(self) -> Iterator[tuple[Arrays, Arrays]]:
        runs, lookahead = self._runs(), list[Arrays]()
        for arrays in itertools.islice(runs, LOOKAHEAD_BATCHES):
            lookahead.append(arrays)
            if sum(map(_size, lookahead)) > MAX_KEPT_BYTES:
                break
        self.origins = Origins(self._traced.joined_tensors, list(map(_real_outputs, lookahead)))
        for arrays in itertools.chain(lookahead, runs):
            outputs, origins = _real_outputs(arrays), {}
            for name, output in outputs.items():
                if (origin := self.origins.of(name, output, arrays.get(name + SUFFIX))) is not None:
                    origins[name] = origin
            yield outputs, origins

    @property
    def index_outputs(self) -> set[str]:
        """The names of the outputs that hold indices, such as an ArgMax's."""
        return self._traced.index_outputs

    def _runs(self) -> Iterator[Arrays]:
        kept = self.kept or ()
        yield from (batch.feed for batch in kept)
        if rest := self._samples.select(range(len(kept), len(self._samples))):
            yield from predict(self._traced.model, rest, label="Float model")

    @functools.cached_property
    def _traced(self) -> _TracedModel:
        source = self._source
        original = load_model(source) if isinstance(source, Path) else source
        model, joined = with_origins(original)
        return _TracedModel(model if joined else source, joined, index_outputs(original.graph))


def _size(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def _real_outputs(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if not name.endswith(SUFFIX)}
