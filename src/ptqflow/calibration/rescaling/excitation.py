"""Give the input and the result of squeeze-and-excitation their own factors.

Its gates shrink some channels a hundred times more than others, so no one set of factors evens out
both y and the product y * gate. A Mul of the gates by s / s' turns y / s into product / s'. The
gates are one number for each channel, so that Mul takes almost no time.
"""

import numpy as np

from ptqflow.calibration.rescaling.equalization import GATE_CLOSED, MEAN_SQUARED_SLOPE
from ptqflow.calibration.rescaling.noise import (
    TINY,
    Choice,
    Consumer,
    reach_of,
    relative,
    rounding_noise,
)
from ptqflow.core.statistics import ChannelStatistics

# A floor for s relative to its median, in case the gates are closed on all the samples.
MIN_FACTOR = 1e-3


def choose_excited_factors(
    weighed: list[Consumer],
    after: Choice,
    y: ChannelStatistics,
    x: ChannelStatistics | None,
    applied: np.ndarray,
) -> Choice:
    """Choose s. `weighed` are the layers that read the product, and `after` has their s'.

    `x` is given if y = x * gate(x). The noise is compared with that of the `applied` factors, and
    s is returned relative to those.
    """
    reach, source = reach_of(weighed, y), x or y

    def noise(s: np.ndarray, product_s: np.ndarray, floor: float = -np.inf) -> float:
        of_x = MEAN_SQUARED_SLOPE * rounding_noise(x, s, reach, floor) if x else 0
        at_layers = sum(c.noise(product_s) / c.signal for c in weighed)
        return of_x + rounding_noise(y, s, reach) + at_layers

    # A channel that stayed quiet in calibration may fire on other data. So none is amplified beyond
    # the point where its rounding adds an average share of the noise. That at most doubles the sum.
    ranges = np.maximum(source.maximum, -source.minimum).astype(np.float64) + TINY
    affordable = np.sqrt(np.mean(ranges**2 * reach) / (reach + TINY))
    s = relative(affordable.clip(ranges, ranges.max()), MIN_FACTOR)
    before = noise(applied, applied, GATE_CLOSED)
    return Choice("activation ranges", s / applied, before, noise(s, after.factors))
