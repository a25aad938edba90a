"""A vector for each sample: whether it keeps its direction, and its nearest neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ptqflow.data.samples import Arrays, Batch
from ptqflow.data.texts.pooling import SENTENCE, Pooling
from ptqflow.data.texts.source import MASKS
from ptqflow.tasks.intervals import bootstrapped, countings, mean
from ptqflow.tasks.metrics import Metric, Score
from ptqflow.tasks.task import Task, sample_pairs

COSINE = Metric("cosine", "Cosine to float", style=".5f")
NEIGHBOURS = Metric("neighbour_agreement", "Neighbour agreement", "%")
# Among few samples fewer count, since any model would find the same ten of eleven.
MAX_NEIGHBOURS, SAMPLES_FOR_EACH = 10, 10
CHUNK = 512


class Vectors(NamedTuple):
    # Of length 1.
    before: np.ndarray
    after: np.ndarray


@dataclass(frozen=True)
class Embedding(Task[Vectors]):
    ignores_labels: ClassVar[bool] = True

    def observe(self, wanted: Arrays, got: Arrays, batch: Batch) -> list[Vectors]:
        masks = next((batch.feed[name] for name in MASKS if name in batch.feed), None)
        pooling = self.facts.pooling or Pooling()
        return [
            Vectors(
                *(_vector(own, None if masks is None else masks[row], pooling) for own in outputs)
            )
            for row, (*outputs, _) in enumerate(sample_pairs(wanted, got, batch))
        ]

    def scores(self, seen: Sequence[Vectors], labels: Sequence[Any], resamples: int) -> list[Score]:
        if len({len(vector) for pair in seen for vector in pair}) != 1:
            return []  # An output whose length follows the data is no embedding.
        before, after = map(np.stack, zip(*seen, strict=True))
        counts = countings(len(seen), resamples)
        scores = [bootstrapped(COSINE, mean(counts, (before * after).sum(1)))]
        if len(seen) > 2:
            count = min(max(len(seen) // SAMPLES_FOR_EACH, 1), MAX_NEIGHBOURS)
            pairs = zip(_neighbours(before, count), _neighbours(after, count), strict=True)
            kept = [100 * len(a & b) / count for a, b in pairs]
            scores.append(bootstrapped(NEIGHBOURS, mean(counts, kept)))
        return scores


def _vector(outputs: Arrays, mask: np.ndarray | None, pooling: Pooling) -> np.ndarray:
    """As the model's files pool it. Or else a pooled output, or the mean over tokens or pixels."""
    rank = 3 if pooling.modes else 2
    # BERT's pooler is often untrained.
    name = min(outputs, key=lambda n: (n != SENTENCE, "pooler" in n, outputs[n].ndim != rank))
    values = np.nan_to_num(outputs[name].astype(np.float32))
    if values.ndim == 3:
        tokens = values[0]
        if mask is not None and mask.shape == tokens.shape[:1] and mask.any():
            tokens = tokens[mask != 0]
        values = pooling.pool(tokens) if pooling.modes else tokens.mean(0)
    elif values.ndim == 4:
        values = values.mean((2, 3))
    values = values.ravel()[: pooling.size]
    return np.asarray(values / (np.linalg.norm(values) or 1), np.float32)


def _neighbours(vectors: np.ndarray, count: int) -> list[set[int]]:
    found: list[set[int]] = []
    for start in range(0, len(vectors), CHUNK):
        distances = -vectors[start : start + CHUNK] @ vectors.T
        np.fill_diagonal(distances[:, start:], np.inf)
        found += map(set, np.argpartition(distances, count - 1)[:, :count].tolist())
    return found
