"""The float model's outputs, which are computed as they are needed.

Where several models are compared with them, the first ones are also kept on disk, up to a limit.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.evaluation.origins import with_origins
from ptqflow.graph.files import load_model
from ptqflow.runtime.observe import predict

MOST_KEPT_BYTES = 128_000_000


class Baseline:
    """Yields each batch's outputs, and for a joined output its elements' origins."""

    def __init__(self, model: ir.Model | Path, samples: Samples) -> None:
        self._source, self._samples = model, samples
        self.kept: Samples | None = None

    @property
    def origins(self) -> dict[str, list[str]]:
        """The names of each joined output's origins."""
        return self._traced[1]

    def keep(self, folder: Path | None = None) -> Samples:
        """Store what the limit allows, in `folder` or else in a temporary file."""

        def within_limit() -> Iterator[Batch]:
            room = MOST_KEPT_BYTES
            for arrays in self:
                if (room := room - sum(array.nbytes for array in arrays.values())) < 0:
                    return
                yield Batch(arrays, [], [])

        self.kept = Samples.write(within_limit(), folder=folder)
        return self.kept

    def __iter__(self) -> Iterator[Arrays]:
        kept = self.kept or ()
        yield from (batch.feed for batch in kept)
        if rest := self._samples.select(range(len(kept), len(self._samples))):
            yield from predict(self._traced[0], rest, label="Float model")

    @functools.cached_property
    def _traced(self) -> tuple[ir.Model | Path, dict[str, list[str]]]:
        source = self._source
        model, origins = with_origins(load_model(source) if isinstance(source, Path) else source)
        return (model if origins else source), origins
