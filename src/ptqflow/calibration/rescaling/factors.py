"""Choose the factors by which a group's channels are divided.

Families of factors are tried against a model of the noise that activations and weights on 8-bit
grids put into the outputs of the layers that read the group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptqflow.calibration.options import RescaleOptions
from ptqflow.core.statistics import ChannelStatistics
from ptqflow.graph.layer import Layer
from ptqflow.transforms.channel_groups import ChannelGroup

ALPHAS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
STRENGTHS = (0.25, 0.5, 0.75)
# A channel that was quiet on the calibration samples may not stay so: it counts as at least
# this share of the median channel.
QUIETEST = 1 / 4
ACTIVATION_STEPS = 255
# Seven bits have 64 steps a side, and compensated rounding takes back about half of their error.
WEIGHT_STEPS = 128


class Choice(NamedTuple):
    rule: str
    factors: np.ndarray
    noise_before: float
    noise: float

    @property
    def gain(self) -> float:
        return self.noise_before / self.noise if self.noise_before and self.noise else 1.0


class Consumer:
    """A layer that reads the group, with its input as seen on two halves of the samples."""

    def __init__(self, layer: Layer, halves: Sequence[ChannelStatistics]) -> None:
        weights = layer.by_input_channel(layer.matrix())
        self.halves, self.whole = halves, halves[0] + halves[1]
        self.peaks = np.abs(weights).max(2)
        self._taps = weights.shape[2]
        self.energy = np.square(weights).sum((1, 2), dtype=np.float64).reshape(-1)
        self._power = self.whole.sum_of_squares / max(self.whole.count, 1)
        self.signal = float(self._power @ self.energy)

    def noise(self, factors: np.ndarray) -> float:
        """The power of the error in the layer's output."""
        seen = self.whole
        span = (seen.maximum / factors).max() - (seen.minimum / factors).min()
        active = seen.non_zeros / max(seen.count, 1)
        rounded = (span * factors / ACTIVATION_STEPS) ** 2 / 12 * active
        from_inputs = np.minimum(rounded, self._power) @ self.energy
        by_group = factors.astype(np.float32).reshape(len(self.peaks), 1, -1)
        steps = (self.peaks * by_group).max(2).astype(np.float64) / WEIGHT_STEPS
        fed = (self._power / factors**2).reshape(len(self.peaks), -1).sum(1) * self._taps
        return float(from_inputs + (steps**2 / 12).sum(1) @ fed)


def choose_factors(
    group: ChannelGroup, consumers: list[Consumer], signals: list[float], options: RescaleOptions
) -> Choice:
    """Each consumer's noise counts relative to its entry in `signals`."""

    def noise(factors: np.ndarray) -> float:
        return sum(r.noise(factors) / signal for r, signal in zip(consumers, signals, strict=True))

    # Factors from one half of the samples are scored on all, so that fitting to chance is no gain.
    halves = [
        _candidates(group, consumers, [r.halves[n] for r in consumers], options) for n in (0, 1)
    ]
    scores = {rule: (noise(halves[0][rule]) + noise(halves[1][rule])) / 2 for rule in halves[0]}
    rule = min(scores, key=scores.__getitem__)
    factors = _candidates(group, consumers, [consumer.whole for consumer in consumers], options)[
        rule
    ]
    return Choice(rule, factors, noise(np.ones(group.channels)), scores[rule])


def _candidates(
    group: ChannelGroup,
    consumers: list[Consumer],
    seen: list[ChannelStatistics],
    options: RescaleOptions,
) -> dict[str, np.ndarray]:
    activation = relative(np.max([np.maximum(s.maximum, -s.minimum) for s in seen], 0))
    weight = relative(np.max([consumer.peaks.max(1).reshape(-1) for consumer in consumers], 0))

    def smoothing(alphas: Sequence[float]) -> dict[str, np.ndarray]:
        return {f"alpha {alpha}": activation**alpha / weight ** (1 - alpha) for alpha in alphas}

    if not group.producers and options.smooth_alpha is not None:
        return smoothing([options.smooth_alpha])
    searched = smoothing(ALPHAS) | {f"activation ranges ^ {p}": activation**p for p in STRENGTHS}
    if not group.producers:
        return searched
    classic = {"weight ranges": _equalizing(group, weight)}
    return classic if options.equalize == "weights" else classic | searched


def equal_weight_ranges(group: ChannelGroup) -> np.ndarray:
    """Cross-layer equalization (Nagel et al. 2019), which needs no data."""
    layers = map(Layer.required, group.consumers)
    peaks = [np.abs(x.by_input_channel(x.matrix())).max((1, 2)).reshape(-1) for x in layers]
    return _equalizing(group, relative(np.max(peaks, 0)))


def _equalizing(group: ChannelGroup, column_ranges: np.ndarray) -> np.ndarray:
    rows = [np.abs(Layer.required(node).matrix()).max(2).reshape(-1) for node in group.producers]
    return np.asarray(np.sqrt(relative(np.max(rows, 0), 1e-3) / column_ranges))


def relative(ranges: np.ndarray, least: float = QUIETEST) -> np.ndarray:
    """Ranges over the median of those that are not zero."""
    live = ranges[ranges > 0].astype(np.float64)
    return np.maximum(ranges / np.median(live), least) if live.size else np.ones(len(ranges))
