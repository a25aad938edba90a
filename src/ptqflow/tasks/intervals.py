"""95% confidence intervals: by a formula for proportions, and otherwise by a paired bootstrap."""

import math
from collections.abc import Sequence

import numpy as np
import scipy

from ptqflow.tasks.metrics import Metric, Score

# The normal distribution's 97.5% quantile.
Z_95 = 1.959964
# The usual number for a percentile bootstrap: 25 resamples lie beyond each end of the interval.
RESAMPLES = 1000
# A metric's value on each row of `resample_counts`.
Draws = np.ndarray


def resample_counts(samples: int, resamples: int) -> np.ndarray:
    """Draw bootstrap resamples, each a row of how often every sample is counted.

    Row 0 counts each sample once. The seed is fixed, so that all models get the same resamples.
    """
    random, rows = np.random.default_rng(0), np.ones((1 + resamples, samples), np.float32)
    for row in rows[1:]:
        row[:] = np.bincount(random.integers(samples, size=samples), minlength=samples)
    # Resamples of a single sample would give an interval of zero width.
    return rows if samples > 1 else rows[:1]


def bootstrapped(metric: Metric, quantized: Draws, of_float: Draws | None = None) -> Score:
    spread = (quantized if of_float is None else quantized - of_float)[1:]
    spread = spread[np.isfinite(spread)]
    interval = tuple(np.percentile(spread, [2.5, 97.5]).tolist()) if len(spread) else None
    before = None if of_float is None else float(of_float[0])
    return Score(metric, float(quantized[0]), before, interval, quantized[1:].tolist())


def ratio(counts: np.ndarray, parts: Sequence[float], wholes: Sequence[float]) -> np.ndarray:
    numerator, denominator = (counts @ np.array([parts, wholes], np.float64).T).T
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))


def mean(counts: np.ndarray, values: Sequence[float]) -> np.ndarray:
    return ratio(counts, values, [1] * len(values))


def proportion(metric: Metric, hits: Sequence[bool]) -> Score:
    """Score the percentage of hits, with Wilson's interval."""
    test = scipy.stats.binomtest(int(sum(hits)), len(hits))
    low, high = test.proportion_ci(method="wilson")
    return Score(metric, 100 * float(test.statistic), None, (100 * float(low), 100 * float(high)))


def paired_interval(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """Compute Agresti and Min's interval for a change in accuracy, in percentage points."""
    gained, lost = int((after & ~before).sum()) + 0.5, int((before & ~after).sum()) + 0.5
    count = len(before) + 2
    change = (gained - lost) / count
    margin = Z_95 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return 100 * max(change - margin, -1), 100 * min(change + margin, 1)
