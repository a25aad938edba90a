"""Embeddings: how well each vector keeps its direction and its nearest neighbours."""

from typing import Any

import numpy as np

from ptqflow.data.model_config.huggingface import architecture
from ptqflow.data.samples import Arrays, Batch
from ptqflow.data.texts.pooling import SENTENCE, Pooling
from ptqflow.data.texts.source import MASKS
from ptqflow.tasks.metrics import Metric, Score, bootstrapped, mean, resample_counts
from ptqflow.tasks.task import Clues, Task, sample_pairs

COSINE = Metric("cosine", "Cosine to float", style=".5f")
NEIGHBOURS = Metric("neighbour_agreement", "Neighbour agreement", "%")
# The number of nearest neighbours compared is a tenth of the sample count, and at most 10.
# A fixed number would fail on small sets: among 11 samples, every model finds the same 10.
MAX_NEIGHBOURS, SAMPLES_PER_NEIGHBOUR = 10, 10
# Only this many rows of the distance matrix are in memory at once.
CHUNK = 512
# A sample's float and quantized embedding, both of unit length.
Vectors = tuple[np.ndarray, np.ndarray]


class Embedding(Task[Vectors]):
    ignores_labels = True

    @classmethod
    def recognizes(cls, clues: Clues) -> bool:
        """Recognize a text model without a head, which outputs a vector for each token."""
        output = clues.config.outputs[0]
        if clues.kind != "texts" or len(output.shape or ()) != 3 or "logits" in output.name:
            return False
        name = architecture(clues.config)
        return not name or name.endswith("Model")

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Vectors]:
        masks = next((batch.feed[name] for name in MASKS if name in batch.feed), None)
        pooling, records = self.facts.pooling or Pooling(), []
        for row, (before, after, _) in enumerate(sample_pairs(reference, quantized, batch)):
            mask = None if masks is None else masks[row]
            records.append((_vector(before, mask, pooling), _vector(after, mask, pooling)))
        return records

    def scores(self, records: list[Vectors], labels: list[Any], resamples: int) -> list[Score]:
        if len({len(vector) for pair in records for vector in pair}) != 1:
            return []  # An output whose length varies with the data is not an embedding.
        before, after = map(np.stack, zip(*records, strict=True))
        counts = resample_counts(len(records), resamples)
        scores = [bootstrapped(COSINE, mean(counts, (before * after).sum(1)))]
        if len(records) > 2:
            count = min(max(len(records) // SAMPLES_PER_NEIGHBOUR, 1), MAX_NEIGHBOURS)
            pairs = zip(_neighbours(before, count), _neighbours(after, count), strict=True)
            kept = [100 * len(a & b) / count for a, b in pairs]
            scores.append(bootstrapped(NEIGHBOURS, mean(counts, kept)))
        return scores


def _vector(outputs: Arrays, mask: np.ndarray | None, pooling: Pooling) -> np.ndarray:
    """Reduce one sample's outputs to a single vector of unit length.

    Token vectors are combined by the model's `pooling`, or averaged if it configures none.
    """
    rank = 3 if pooling.modes else 2
    # Prefer the sentence embedding, and avoid BERT's pooler, which is often untrained.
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
    nearest: list[set[int]] = []
    for start in range(0, len(vectors), CHUNK):
        distances = -vectors[start : start + CHUNK] @ vectors.T
        np.fill_diagonal(distances[:, start:], np.inf)
        nearest += map(set, np.argpartition(distances, count - 1)[:, :count].tolist())
    return nearest
