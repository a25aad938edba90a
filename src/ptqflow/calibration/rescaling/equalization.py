"""Cross-layer equalization (Nagel et al., 2019, arXiv:1906.04721), and its extension to gates.

Between two layers, relu(x / s) = relu(x) / s. So the first layer's weight rows can be divided by s,
and the second's columns multiplied by s. If r1 is a row's range and r2 is the matching column's,
s = sqrt(r1 / r2) makes the two ranges equal.

SiLU and hard-swish compute x * gate(x), where the gate is a Sigmoid or HardSigmoid. They can be
equalized too, at the cost of a Mul that turns x / s back into x for the gate.
"""

from collections.abc import Sequence

import numpy as np

from ptqflow.calibration.rescaling.noise import Choice, Consumer, reach_of, relative, rounding_noise
from ptqflow.core.quant_params import EXACT_STEPS
from ptqflow.core.statistics import ChannelStatistics
from ptqflow.graph.layer import Layer
from ptqflow.transforms.channel_groups import ChannelGroup

# A floor on r1 relative to its median, so that a row of zeros does not get the factor 0.
MIN_ROW_RANGE = 1e-3
# For x * gate(x), the pairs (p, floor) to try in s = max(channel's range / median range, floor)^p.
# They go from cautious to bold: p = 1 makes the ranges equal, and a low floor includes quiet ones.
GATE_RULES = ((0.5, 1.0), (0.5, 1 / 4), (0.75, 1 / 4), (1.0, 1 / 4), (1.0, 1 / 8))
# The gate is nearly 0 below this x. Without a rescale, the quantized range of x can start here.
GATE_CLOSED = -4.0
# An estimate of the mean squared slope of x * gate(x), which scales the rounding noise of x.
MEAN_SQUARED_SLOPE = 0.3


def equal_weight_ranges(group: ChannelGroup) -> np.ndarray:
    """The paper's factors, from the weights alone."""
    layers = map(Layer.required, group.consumers)
    r2 = [np.abs(x.by_input_channel(x.matrix())).max((1, 2)).reshape(-1) for x in layers]
    return equalizing_factors(group, relative(np.max(r2, 0)))


def equalizing_factors(group: ChannelGroup, r2: np.ndarray) -> np.ndarray:
    r1 = [np.abs(Layer.required(node).matrix()).max(2).reshape(-1) for node in group.producers]
    return np.asarray(np.sqrt(relative(np.max(r1, 0), MIN_ROW_RANGE) / r2))


def choose_gated_factors(
    consumers: list[Consumer], halves: Sequence[ChannelStatistics], y: ChannelStatistics | None
) -> Choice:
    """Choose s for y = x * gate(x). `halves` has the statistics of x on each half of the samples.

    `y` is given if squeeze-and-excitation follows, since the consumers then read other tensors.
    """
    x = halves[0] + halves[1]
    reach = reach_of(consumers, y)

    def noise(s: np.ndarray, floor: float = -np.inf) -> float:
        around_gate = MEAN_SQUARED_SLOPE * rounding_noise(x, s, reach, floor)
        around_gate += rounding_noise(y, s, reach) if y else 0
        return around_gate + sum(c.noise(s) / c.signal for c in consumers)

    scores = {r: sum(noise(_gated_factors(half, *r)) for half in halves) / 2 for r in GATE_RULES}
    power, floor = min(scores, key=scores.__getitem__)
    before = noise(np.ones(len(x.maximum)), GATE_CLOSED)
    rule = f"activation ranges ^ {power}, through the gate"
    return Choice(rule, _gated_factors(x, power, floor), before, scores[power, floor])


def _gated_factors(x: ChannelStatistics, power: float, floor: float) -> np.ndarray:
    """Compute s. It is rounded to multiples of 1/128, so that 8 bits hold it exactly."""
    s = relative(np.maximum(x.maximum, -x.minimum), floor) ** power
    return np.asarray(np.ceil(s / s.max() * EXACT_STEPS) / (EXACT_STEPS + 1))
