"""Choose the factors that equalize a Conv's channels through a SiLU or hard-swish.

With the gate's input multiplied back, (x / s) * gate(x / s * s) is exactly x * gate(x) / s. That
Mul takes time in every run, so it is only proposed.
"""

from collections.abc import Sequence

import numpy as np

from ptqflow.calibration.rescaling.factors import ACTIVATION_STEPS, Choice, Consumer, relative
from ptqflow.core.quant_params import EXACT_STEPS
from ptqflow.core.statistics import ChannelStatistics

STRENGTHS = (0.5, 0.75, 1.0)
# Under this the gate is as good as shut, so the grid of an undivided x may end here.
SHUT = -4.0
# The mean square of the slope at which the rounding of x reaches the product.
SLOPE_POWER = 0.3


def choose_gated_factors(consumers: list[Consumer], halves: Sequence[ChannelStatistics]) -> Choice:
    """`halves` describe x on two halves of the samples."""
    x = halves[0] + halves[1]

    def noise(factors: np.ndarray, least: float = -np.inf) -> float:
        span = (x.maximum / factors).max() - max((x.minimum / factors).min(), least)
        rounding = SLOPE_POWER * (span * factors / ACTIVATION_STEPS) ** 2 / 12
        return sum((r.noise(factors) + float(rounding @ r.energy)) / r.signal for r in consumers)

    scores = {p: sum(noise(_factors(half, p)) for half in halves) / 2 for p in STRENGTHS}
    strength = min(scores, key=scores.__getitem__)
    before = noise(np.ones(len(x.maximum)), SHUT)
    rule = f"activation ranges ^ {strength}, through the gate"
    return Choice(rule, _factors(x, strength), before, scores[strength])


def _factors(x: ChannelStatistics, strength: float) -> np.ndarray:
    """Whole steps of a power of two, which every 8-bit scheme holds exactly."""
    wanted = relative(np.maximum(x.maximum, -x.minimum)) ** strength
    return np.asarray(np.ceil(wanted / wanted.max() * EXACT_STEPS) / (EXACT_STEPS + 1))
