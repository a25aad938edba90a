"""Predict the noise that 8-bit quantization adds to a layer's output, for given rescale factors.

Factors s are chosen before the sensitivities exist, so each layer is looked at alone. Its input
X / s has one scale, step_X, and each row i of its weights s W has the scale step_W[i]. Rounding
errors are taken as independent, with a variance of step^2 / 12:

    noise = sum over input channels j of (s_j step_X)^2 / 12 * |W[:, j]|^2
          + sum over rows i of step_W[i]^2 / 12 * E|X / s|^2
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptqflow.core.statistics import ChannelStatistics
from ptqflow.graph.layer import Layer

ACTIVATION_STEPS = 255
# A weight's step is peak / 127, or up to twice that on x86, where GPTQ wins most of it back.
WEIGHT_STEPS = 128
# A channel that is nearly zero in calibration may be larger on other data. So its range counts as
# at least this fraction of the median range, which limits how much a rescale amplifies it.
MIN_RELATIVE_RANGE = 1 / 4
# Keeps a channel of zeros from a division by zero.
TINY = 1e-30


class Choice(NamedTuple):
    # The formula that gave the factors, in words for the summary.
    rule: str
    factors: np.ndarray
    noise_before: float
    noise: float

    @property
    def gain(self) -> float:
        return self.noise_before / self.noise if self.noise_before and self.noise else 1.0


class Consumer:
    """A layer that reads the rescaled tensor.

    `halves` has that tensor's statistics on each half of the samples.
    """

    def __init__(self, layer: Layer, halves: Sequence[ChannelStatistics]) -> None:
        W = layer.by_input_channel(layer.matrix())
        self.halves, self.whole = halves, halves[0] + halves[1]
        self._taps = W.shape[2]
        # (groups, outputs, input channels): the largest weight over the kernel's positions.
        self.weight_peaks = np.abs(W).max(2)
        # For each input channel j: |W[:, j]|^2 and E[X_j^2].
        self.weight_energy = np.square(W).sum((1, 2), dtype=np.float64).reshape(-1)
        self.input_power = self.whole.mean_square
        self.signal = float(self.input_power @ self.weight_energy)

    def noise(self, s: np.ndarray) -> float:
        X, groups = self.whole, len(self.weight_peaks)
        span = (X.maximum / s).max() - (X.minimum / s).min()
        # Zeros have no rounding error.
        variance = (span * s / ACTIVATION_STEPS) ** 2 / 12 * (X.non_zeros / max(X.count, 1))
        # At worst a channel rounds to all zeros, so its error cannot exceed its mean square.
        from_inputs = np.minimum(variance, self.input_power) @ self.weight_energy
        peaks = (self.weight_peaks * s.astype(np.float32).reshape(groups, 1, -1)).max(2)
        weight_steps = peaks.astype(np.float64) / WEIGHT_STEPS
        input_power = (self.input_power / s**2).reshape(groups, -1).sum(1) * self._taps
        return float(from_inputs + (weight_steps**2 / 12).sum(1) @ input_power)


def reach_of(consumers: list[Consumer], excited: ChannelStatistics | None) -> np.ndarray:
    """How much of each channel's error reaches the consumers' outputs.

    Squeeze-and-excitation shrinks an error of the `excited` tensor as it shrinks the channel.
    """
    reach = np.zeros(len(consumers[0].input_power))
    for c in consumers:
        shrunk = np.minimum(c.input_power / (excited.mean_square + TINY), 1) if excited else 1
        reach += c.weight_energy * shrunk / c.signal
    return reach


def rounding_noise(
    X: ChannelStatistics, s: np.ndarray, reach: np.ndarray, floor: float = -np.inf
) -> float:
    """The noise of a tensor on the way to the consumers. Its range starts at `floor` or above."""
    span = (X.maximum / s).max() - max((X.minimum / s).min(), floor)
    return float((span * s / ACTIVATION_STEPS) ** 2 / 12 @ reach)


def relative(ranges: np.ndarray, floor: float = MIN_RELATIVE_RANGE) -> np.ndarray:
    """Each channel's range over the median of the non-zero ranges, but at least `floor`."""
    nonzero = ranges[ranges > 0].astype(np.float64)
    return np.maximum(ranges / np.median(nonzero), floor) if nonzero.size else np.ones(len(ranges))
