"""A vector for each sample: whether it keeps its direction, and its nearest neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ptqflow.data.samples import Arrays, Batch
from ptqflow.data.texts.source import MASKS
from ptqflow.tasks.intervals import bootstrapped, countings, mean
from ptqflow.tasks.metrics import Metric, Score
from ptqflow.tasks.task import Task, sample_pairs

COSINE = Metric("cosine", "Cosine to float", style=".5f")
NEIGHBOURS = Metric("neighbour_agreement", "Neighbour agreement", "%")
# Among few samples fewer count, since any model would find the same ten of eleven.
MOST_NEIGHBOURS, SAMPLES_FOR_EACH = 10, 10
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
        return [
            Vectors(*(_vector(own, None if masks is None else masks[row]) for own in outputs))
            for row, (*outputs, _) in enumerate(sample_pairs(wanted, got, batch))
        ]

    def scores(self, seen: Sequence[Vectors], labels: Sequence[Any], resamples: int) -> list[Score]:
        if len({len(vector) for pair in seen for vector in pair}) != 1:
            return []  # An output whose length follows the data is no embedding.
        before, after = map(np.stack, zip(*seen, strict=True))
        counts = countings(len(seen), resamples)
        scores = [bootstrapped(COSINE, mean(counts, (before * after).sum(1)))]
        if len(seen) > 2:
            count = min(max(len(seen) // SAMPLES_FOR_EACH, 1), MOST_NEIGHBOURS)
            pairs = zip(_neighbours(before, count), _neighbours(after, count), strict=True)
            kept = [100 * len(a & b) / count for a, b in pairs]
            scores.append(bootstrapped(NEIGHBOURS, mean(counts, kept)))
        return scores


def _vector(outputs: Arrays, mask: np.ndarray | None) -> np.ndarray:
    """A pooled output, or else the mean over tokens or pixels. BERT's pooler is often untrained."""
    name = min(outputs, key=lambda name: ("pooler" in name, outputs[name].ndim != 2))
    values = np.nan_to_num(outputs[name].astype(np.float32))
    if values.ndim == 3:
        is_masked = mask is not None and mask.shape == values.shape[1:2] and mask.any()
        values = np.average(values[0], 0, mask if is_masked else None)
    elif values.ndim == 4:
        values = values.mean((2, 3))
    return np.asarray(values.ravel() / (np.linalg.norm(values) or 1), np.float32)


def _neighbours(vectors: np.ndarray, count: int) -> list[set[int]]:
    found: list[set[int]] = []
    for start in range(0, len(vectors), CHUNK):
        distances = -vectors[start : start + CHUNK] @ vectors.T
        np.fill_diagonal(distances[:, start:], np.inf)
        found += map(set, np.argpartition(distances, count - 1)[:, :count].tolist())
    return found
