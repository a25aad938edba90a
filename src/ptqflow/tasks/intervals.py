"""95% intervals: by a formula for shares of samples, and else by a paired bootstrap."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ptqflow.tasks.metrics import Metric, Score

Z_95 = 1.959964
RESAMPLES = 1000

# From rows of how often each sample is counted, to a value for each row.
Statistic = Callable[[np.ndarray], np.ndarray]


def countings(samples: int, resamples: int) -> np.ndarray:
    """The first row counts each sample once. The seed is fixed, so all models get the same rows."""
    random, rows = np.random.default_rng(0), np.ones((1 + resamples, samples), np.float32)
    for row in rows[1:]:
        row[:] = np.bincount(random.integers(samples, size=samples), minlength=samples)
    # One sample shows no spread.
    return rows if samples > 1 else rows[:1]


def bootstrapped(
    metric: Metric, quantized: np.ndarray, of_float: np.ndarray | None = None
) -> Score:
    """From a value for each row of `countings`."""
    spread = (quantized if of_float is None else quantized - of_float)[1:]
    spread, interval = spread[np.isfinite(spread)], None
    if len(spread):
        low, high = np.percentile(spread, [2.5, 97.5]).tolist()
        interval = low, high
    before = None if of_float is None else float(of_float[0])
    return Score(metric, float(quantized[0]), before, interval, quantized[1:].tolist())


def ratio(counts: np.ndarray, parts: Sequence[float], wholes: Sequence[float]) -> np.ndarray:
    """For each row of counts: the sum of the samples' parts over that of their wholes."""
    above, below = (counts @ np.array([parts, wholes], np.float64).T).T
    return np.asarray(above / np.where(below > 0, below, np.nan))


def mean(counts: np.ndarray, values: Sequence[float]) -> np.ndarray:
    return ratio(counts, values, [1] * len(values))


def share(metric: Metric, hits: Sequence[bool]) -> Score:
    """In percent, with Wilson's interval."""
    count, rate = len(hits), sum(hits) / len(hits)
    added = Z_95**2 / count
    centre = (rate + added / 2) / (1 + added)
    margin = math.sqrt(added * rate * (1 - rate) + added**2 / 4) / (1 + added)
    return Score(metric, 100 * rate, None, (100 * (centre - margin), 100 * min(centre + margin, 1)))


def paired_interval(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """Agresti and Min's interval for a change in accuracy, in points."""
    gained, lost = int((after & ~before).sum()) + 0.5, int((before & ~after).sum()) + 0.5
    count = len(before) + 2
    change = (gained - lost) / count
    margin = Z_95 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return 100 * max(change - margin, -1), 100 * min(change + margin, 1)
