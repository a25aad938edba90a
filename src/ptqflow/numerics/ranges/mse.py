"""The range with the least expected squared error, from rounding and from clipping."""

import numpy as np

from ptqflow.numerics.grid import Scheme
from ptqflow.numerics.ranges.request import FRACTIONS, PLAIN_USE, Range, Request, Use
from ptqflow.numerics.statistics import TensorStatistics

LEVELS = 256


def least_error(request: Request) -> Range:
    statistics, scheme, use = request.statistics, request.scheme, request.use
    # Float codes are as fine in any range, so clipping would gain nothing.
    if is_discrete(statistics) or not scheme.is_uniform:
        return statistics.minimum, statistics.maximum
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
