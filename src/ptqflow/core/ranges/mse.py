"""The range with the least expected squared error, from rounding and from clipping."""

import numpy as np

from ptqflow.core.quant_params import Scheme
from ptqflow.core.ranges.request import FRACTIONS, Range, Request, Use
from ptqflow.core.statistics import TensorStatistics


def least_error(request: Request) -> Range:
    statistics, scheme, use = request.statistics, request.scheme, request.use
    # Float codes are as fine in any range, so clipping would gain nothing.
    if statistics.is_discrete or not scheme.is_uniform:
        return statistics.minimum, statistics.maximum
    lows, highs = (
        end * (FRACTIONS if end else FRACTIONS[:1])
        for end in (min(statistics.minimum, 0), max(statistics.maximum, 0))
    )
    low, high = lows[0], highs[0]
    error = ExpectedError(statistics, scheme, use)
    if scheme.symmetric:
        lows, highs = low * FRACTIONS, high * FRACTIONS
        best = error(lows, highs).argmin()
        return float(lows[best]), float(highs[best])
    for _ in range(2):
        low = lows[error(lows, high).argmin()]
        high = highs[error(low, highs).argmin()]
    return float(low), float(high)


class ExpectedError:
    """The weighted squared error of grids over [low, high], summed over the calibration values."""

    def __init__(self, statistics: TensorStatistics, scheme: Scheme, use: Use) -> None:
        self._scheme, self._use = scheme, use
        x, count = statistics.occupied()
        y, nudge = use.response(x), 1e-4 * max(-statistics.minimum, statistics.maximum)
        sensitive = count * ((use.response(x + nudge) - y) / nudge) ** 2
        terms = [sensitive, sensitive * x**2, *(count * y**power for power in range(3))]
        self._x, self._totals = x, np.zeros((len(terms), len(x) + 1))
        np.cumsum(terms, axis=1, out=self._totals[:, 1:])

    def __call__(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        qparams = self._scheme.fit(low, high)
        step, zero_point = qparams.scale.astype(np.float64), qparams.zero_point.astype(np.int64)
        bottom, top = ((code - zero_point) * step for code in self._scheme.limits)
        # A value much nearer to zero than a step loses only itself.
        near = step / np.sqrt(12)
        small = self._up_to(np.minimum(near, top)) - self._up_to(np.maximum(-near, bottom))
        # Up to half a step past the ends, a value is rounded like any other.
        below, up_to_last = self._up_to(bottom - step / 2), self._up_to(top + step / 2)
        rounding = near**2 * (up_to_last[0] - below[0] - small[0]) + small[1]
        clipped = self._clipping(below, bottom)
        clipped += self._clipping(self._totals[:, -1:] - up_to_last, top)
        return np.asarray(rounding + self._use.clipping_weight * clipped)

    def _up_to(self, ends: np.ndarray) -> np.ndarray:
        return self._totals[:, np.searchsorted(self._x, ends)]

    def _clipping(self, sums: np.ndarray, end: np.ndarray) -> np.ndarray:
        (count, first, second), to = sums[2:], self._use.response(end)
        return np.asarray(np.maximum(second - 2 * to * first + to**2 * count, 0))
