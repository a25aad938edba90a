"""The float model's outputs, which are computed as they are needed.

Where several models are compared with them, the first ones are also kept on disk, up to a limit.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ptqflow.core.parts import Origins
from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.graph.files import load_model
from ptqflow.graph.indices import index_outputs
from ptqflow.graph.origins import SUFFIX, with_origins
from ptqflow.runtime.observe import predict

MAX_KEPT_BYTES = 128_000_000
# These show which channels of an output are unlike the others.
FIRST_RUNS = 8


class Baseline:
    """Yields each batch's outputs, and the origins of the elements of those that have several."""

    def __init__(self, model: ir.Model | Path, samples: Samples) -> None:
        self._source, self._samples = model, samples
        self.kept: Samples | None = None
        # Known once the first outputs are yielded.
        self.origins = Origins({}, [])

    def keep(self, folder: Path | None = None) -> Samples:
        """Store what the limit allows, in `folder` or else in a temporary file."""

        def within_limit() -> Iterator[Batch]:
            room = MAX_KEPT_BYTES
            for arrays in self._runs():
                if (room := room - sum(array.nbytes for array in arrays.values())) < 0:
                    return
                yield Batch(arrays, [], [])

        self.kept = Samples.write(within_limit(), folder=folder)
        return self.kept

    def __iter__(self) -> Iterator[tuple[Arrays, Arrays]]:
        runs, first, room = self._runs(), list[Arrays](), MAX_KEPT_BYTES
        for arrays in runs:
            first.append(arrays)
            room -= sum(array.nbytes for array in arrays.values())
            if room < 0 or len(first) == FIRST_RUNS:
                break
        self.origins = Origins(self._traced[1], list(map(_outputs, first)))
        for arrays in itertools.chain(first, runs):
            outputs = _outputs(arrays)
            found = {n: self.origins.of(n, a, arrays.get(n + SUFFIX)) for n, a in outputs.items()}
            yield outputs, {name: array for name, array in found.items() if array is not None}

    @property
    def index_outputs(self) -> set[str]:
        return self._traced[2]

    def _runs(self) -> Iterator[Arrays]:
        kept = self.kept or ()
        yield from (batch.feed for batch in kept)
        if rest := self._samples.select(range(len(kept), len(self._samples))):
            yield from predict(self._traced[0], rest, label="Float model")

    @functools.cached_property
    def _traced(self) -> tuple[ir.Model | Path, dict[str, list[str]], set[str]]:
        source = self._source
        original = load_model(source) if isinstance(source, Path) else source
        model, origins = with_origins(original)
        return (model if origins else source), origins, index_outputs(original.graph)


def _outputs(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if not name.endswith(SUFFIX)}
