"""MSE calibration: the range with the least expected squared error.

The error is taken after f, the elementwise function that follows the tensor (`Use.response`):

    a value x inside the range adds    f'(x)^2 * min(step^2 / 12, x^2)
    a value x beyond an end adds       clipping_weight * (f(x) - f(end))^2
"""

import numpy as np

from ptqflow.core.quant_params import Scheme
from ptqflow.core.ranges.request import FRACTIONS, Range, Request, Use
from ptqflow.core.statistics import TensorStatistics


def min_error(request: Request) -> Range:
    statistics, scheme = request.statistics, request.scheme
    # float8 has the same relative precision in any range, so clipping would gain nothing.
    if statistics.is_discrete or not scheme.is_uniform:
        return statistics.minimum, statistics.maximum
    ends = min(statistics.minimum, 0), max(statistics.maximum, 0)
    lows, highs = (end * (FRACTIONS if end else FRACTIONS[:1]) for end in ends)
    low, high = lows[0], highs[0]
    error = ExpectedError(statistics, scheme, request.use)
    if scheme.symmetric:
        lows, highs = low * FRACTIONS, high * FRACTIONS
        best = error(lows, highs).argmin()
        return float(lows[best]), float(highs[best])
    for _ in range(2):  # Coordinate descent: the best choice for one end depends on the other.
        low = lows[error(lows, high).argmin()]
        high = highs[error(low, highs).argmin()]
    return float(low), float(high)


class ExpectedError:
    """Gives the error of many ranges at once, from cumulative sums over the histogram's bins."""

    def __init__(self, statistics: TensorStatistics, scheme: Scheme, use: Use) -> None:
        self._scheme, self._use = scheme, use
        x, count = statistics.occupied()
        y, dx = use.response(x), 1e-4 * max(-statistics.minimum, statistics.maximum)
        squared_slope = count * ((use.response(x + dx) - y) / dx) ** 2
        # The first two terms give the rounding error. The other three give the clipping error.
        terms = [squared_slope, squared_slope * x**2, *(count * y**power for power in range(3))]
        self._x, self._cumulative = x, np.zeros((len(terms), len(x) + 1))
        np.cumsum(terms, axis=1, out=self._cumulative[:, 1:])

    def __call__(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        qparams = self._scheme.fit(low, high)
        step, zero_point = qparams.scale.astype(np.float64), qparams.zero_point.astype(np.int64)
        bottom, top = ((limit - zero_point) * step for limit in self._scheme.limits)
        rms = step / np.sqrt(12)
        near_zero = self._up_to(np.minimum(rms, top)) - self._up_to(np.maximum(-rms, bottom))
        # A value up to half a step outside the range counts as rounded, and not as clipped.
        below, up_to_top = self._up_to(bottom - step / 2), self._up_to(top + step / 2)
        rounding = rms**2 * (up_to_top[0] - below[0] - near_zero[0]) + near_zero[1]
        clipping = self._clipping(below, bottom)
        clipping += self._clipping(self._cumulative[:, -1:] - up_to_top, top)
        return np.asarray(rounding + self._use.clipping_weight * clipping)

    def _up_to(self, ends: np.ndarray) -> np.ndarray:
        return self._cumulative[:, np.searchsorted(self._x, ends)]

    def _clipping(self, sums: np.ndarray, end: np.ndarray) -> np.ndarray:
        count, sum_y, sum_y2 = sums[2:]
        y_end = self._use.response(end)
        return np.asarray(np.maximum(sum_y2 - 2 * y_end * sum_y + y_end**2 * count, 0))
