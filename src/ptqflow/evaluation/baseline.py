"""The float model's outputs, computed on demand or read from a cache on disk."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ptqflow.core.parts import Origins, without_masks
from ptqflow.core.variation import Variation
from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.evaluation.pipeline import Judged, Pipeline
from ptqflow.graph import edit
from ptqflow.graph.decisions import index_outputs
from ptqflow.graph.feeding import scored_outputs
from ptqflow.graph.files import load_model
from ptqflow.graph.origins import SUFFIX, with_origins
from ptqflow.runtime.observe import predict
from ptqflow.tasks.language import FOLLOWING, PROMPT, TEXT

# The most float outputs to cache on disk. The rest are recomputed for each comparison.
MAX_KEPT_BYTES = 128_000_000
# An output's channels are grouped by their magnitude in the first batches, up to this many.
LOOKAHEAD_BATCHES = 8


class Baseline:
    """Yields two dicts for each batch: the float outputs, and their elements' origins.

    An origin is the tensor and channel group that an element came from (see `core.parts`). An
    output with only one origin is missing from the second dict.
    """

    def __init__(self, model: ir.Model | Path, samples: Samples) -> None:
        original = load_model(model) if isinstance(model, Path) else model
        # For each output that joins several tensors, `traced` has an extra output, named with
        # SUFFIX, which says from which tensor each element came.
        traced, self._joined = with_origins(original)
        self._model, self._samples = traced if self._joined else model, samples
        self.index_outputs = index_outputs(original.graph)
        # A task is given these outputs too, but they have no SQNR.
        unscored = set(original.graph.outputs) - set(scored_outputs(original.graph))
        self.unscored = set(map(edit.name, unscored))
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
        self.origins = Origins(self._joined, [self.scored(_real_outputs(a)) for a in lookahead])
        yield from map(self._with_origins, itertools.chain(lookahead, runs))

    def on(self, others: Samples) -> Iterator[tuple[Arrays, Arrays]]:
        """Yield the same for other samples. Iterate over the baseline first, to find origins."""
        return map(self._with_origins, self._predict(others))

    def scored(self, outputs: Arrays) -> Arrays:
        return {name: array for name, array in outputs.items() if name not in self.unscored}

    def add_variations(
        self, variations: dict[str, Variation], outputs: Arrays, origins: Arrays, rows: int
    ) -> None:
        """Add one batch to each output's variation. Indices have none."""
        for name in outputs.keys() - self.index_outputs - self.unscored:
            variation = variations.setdefault(name, Variation(self.origins.count(name)))
            variation.add(without_masks(outputs[name]), rows, origins.get(name))

    def _with_origins(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        outputs, origins = _real_outputs(arrays), {}
        for name, output in self.scored(outputs).items():
            if (origin := self.origins.of(name, output, arrays.get(name + SUFFIX))) is not None:
                origins[name] = origin
        return outputs, origins

    def _runs(self) -> Iterator[Arrays]:
        kept = self.kept or ()
        yield from (batch.feed for batch in kept)
        if rest := self._samples.select(range(len(kept), len(self._samples))):
            yield from self._predict(rest)

    def _predict(self, samples: Samples) -> Iterator[Arrays]:
        return predict(self._model, samples, label="Float model")


class PipelineBaseline(Baseline):
    """A float pipeline's outputs. Only its logits are scored, and they need no origins."""

    def __init__(self, pipeline: Pipeline, samples: Samples) -> None:
        self._pipeline, self._samples, self.kept = pipeline, samples, None
        self.index_outputs, self.unscored = set(), {FOLLOWING, PROMPT, TEXT}

    def __iter__(self) -> Iterator[tuple[Arrays, Arrays]]:
        return ((outputs, {}) for outputs in self._runs())

    def add_variations(self, *_: object, **__: object) -> None:
        pass

    def _predict(self, samples: Samples) -> Iterator[Arrays]:
        return self._pipeline.predict(samples, "native", "Float model")


def baseline_of(model: ir.Model | Judged, samples: Samples) -> Baseline:
    if isinstance(model, Pipeline):
        return PipelineBaseline(model, samples)
    return Baseline(model, samples)


def _size(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def _real_outputs(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if not name.endswith(SUFFIX)}
