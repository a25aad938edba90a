"""Choose the span of an activation's grid from its statistics."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from ptqflow.numerics.grid import Scheme
from ptqflow.numerics.statistics import TensorStatistics

Method = Literal["minmax", "average", "percentile", "entropy", "mse"]
Range = tuple[float, float]
Response = Callable[[np.ndarray], np.ndarray]


class Use(NamedTuple):
    """How a tensor's errors reach the rest of the model."""

    # The elementwise function through which it is read.
    response: Response = lambda values: values
    # Rounding errors are independent and cancel in the next layer's sums. Clipping errors share a
    # sign and fall on neighbouring values, so they count this many times over.
    clipping_weight: float = 2.0


PLAIN_USE = Use()
# The extremes that a MatMul or Gemm reads are the few tokens or features that decide its result.
MATRIX_USE = Use(clipping_weight=256.0)
FRACTIONS = np.geomspace(1, 1 / 32, 96)
LEVELS = 256
BYTE = Scheme("uint8", symmetric=False)


def choose_range(
    statistics: TensorStatistics,
    method: Method,
    scheme: Scheme,
    percentile: float = 99.999,
    use: Use = PLAIN_USE,
) -> Range:
    whole = statistics.minimum, statistics.maximum
    if whole == (0, 0):
        # Any grid holds zero; an ordinary scale keeps the next layer's int32 bias precise.
        return 0.0, 1.0
    if method == "average":
        runs = statistics.runs
        return statistics.sum_of_minima / runs, statistics.sum_of_maxima / runs
    if method == "percentile":
        return _by_percentile(statistics, percentile)
    if method == "entropy":
        return _by_entropy(statistics, scheme)
    if method == "mse" and not is_discrete(statistics):
        return _by_error(statistics, scheme, use)
    return whole


def expected_error(
    statistics: TensorStatistics,
    scheme: Scheme,
    low: np.ndarray,
    high: np.ndarray,
    use: Use = PLAIN_USE,
) -> np.ndarray:
    """The weighted squared error of grids over [low, high], summed over the calibration values."""
    x, count = statistics.occupied()
    respond = use.response
    grid = scheme.fit(low, high)
    step = grid.scale.astype(np.float64)
    bottom, top = ((code - grid.zero_point.astype(np.int64)) * step for code in scheme.limits)
    y, nudge = respond(x), 1e-4 * max(-statistics.minimum, statistics.maximum)
    sensitive = count * ((respond(x + nudge) - y) / nudge) ** 2

    def between(
        terms: np.ndarray, start: np.ndarray | float, stop: np.ndarray | float
    ) -> np.ndarray:
        totals = np.concatenate([[0], np.cumsum(terms)])
        return np.asarray(totals[np.searchsorted(x, stop)] - totals[np.searchsorted(x, start)])

    def clipping(start: np.ndarray | float, stop: np.ndarray | float, to: np.ndarray) -> np.ndarray:
        n, first, second = (between(count * y**power, start, stop) for power in range(3))
        return np.asarray(np.maximum(second - 2 * to * first + to**2 * n, 0))

    # A value much nearer to zero than a step loses only itself.
    near = step / np.sqrt(12)
    near_low, near_high = np.maximum(-near, bottom), np.minimum(near, top)
    # Up to half a step past the ends, a value is rounded like any other.
    first, last = bottom - step / 2, top + step / 2
    rounding = near**2 * (between(sensitive, first, last) - between(sensitive, near_low, near_high))
    rounding += between(sensitive * x**2, near_low, near_high)
    clipped = clipping(-np.inf, first, respond(bottom)) + clipping(last, np.inf, respond(top))
    return np.asarray(rounding + use.clipping_weight * clipped)


def is_discrete(statistics: TensorStatistics) -> bool:
    """Pixels and the like take few, evenly spaced values, which their whole range holds exactly."""
    bins = np.flatnonzero(statistics.histogram.counts)
    return bins.size < 2 or (bins.size <= LEVELS and np.diff(bins).min() > 1)


def _by_error(statistics: TensorStatistics, scheme: Scheme, use: Use) -> Range:
    lows, highs = (
        end * (FRACTIONS if end else FRACTIONS[:1])
        for end in (min(statistics.minimum, 0), max(statistics.maximum, 0))
    )
    low, high = lows[0], highs[0]
    if scheme.symmetric:
        lows, highs = low * FRACTIONS, high * FRACTIONS
        best = expected_error(statistics, scheme, lows, highs, use).argmin()
        return float(lows[best]), float(highs[best])
    for _ in range(2):
        low = lows[expected_error(statistics, scheme, lows, high, use).argmin()]
        high = highs[expected_error(statistics, scheme, low, highs, use).argmin()]
    return float(low), float(high)


def _by_percentile(statistics: TensorStatistics, percentile: float) -> Range:
    """Cut at most (100 - percentile)% of the non-zero values from each end."""
    counts, edges = statistics.histogram.counts, statistics.histogram.edges
    tail = counts.sum() * (1 - percentile / 100)
    low = edges[np.searchsorted(np.cumsum(counts), tail, side="right")]
    high = edges[::-1][np.searchsorted(np.cumsum(counts[::-1]), tail, side="right")]
    return max(float(low), statistics.minimum), min(float(high), statistics.maximum)


def _by_entropy(statistics: TensorStatistics, scheme: Scheme) -> Range:
    """The threshold whose grid is nearest to the clipped values in Kullback-Leibler divergence."""
    x, count = statistics.occupied()
    bin_width = float(np.diff(statistics.histogram.edges[:2])[0])
    best, least = (statistics.minimum, statistics.maximum), np.inf
    for threshold in max(-statistics.minimum, statistics.maximum) * FRACTIONS:
        low, high = max(statistics.minimum, -threshold), min(statistics.maximum, threshold)
        start, stop = np.searchsorted(x, low), np.searchsorted(x, high, side="right")
        grid = scheme.fit(low, high)
        # A grid finer than the histogram would look lossless, whatever it clips.
        if stop <= start or grid.scale < bin_width:
            break
        kept = count[start:stop]
        clipped = kept.copy()
        clipped[0] += count[:start].sum()
        clipped[-1] += count[stop:].sum()
        cell = np.unique(grid.quantize(x[start:stop]), return_inverse=True)[1]
        coarse = (np.bincount(cell, kept) / np.bincount(cell))[cell]
        divergence = np.sum(clipped * np.log(clipped / coarse))
        if divergence < least:
            best, least = (float(low), float(high)), divergence
    return best
