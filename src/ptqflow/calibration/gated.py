"""Choose the factors that equalize a Conv's channels through a SiLU or hard-swish.

With the gate's input multiplied back, (x / s) * gate(x / s * s) is exactly x * gate(x) / s. That
Mul takes time in every run, so it goes only where it removes much noise for its size.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.factors import ACTIVATION_STEPS, Choice, Reader, relative
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.layer import layers_of
from ptqflow.numerics.grid import EXACT_STEPS
from ptqflow.numerics.statistics import ChannelStatistics
from ptqflow.runtime.observe import observe

STRENGTHS = (0.5, 0.75, 1.0)
# Under this the gate is as good as shut, so the grid of an undivided x may end here.
SHUT = -4.0
# The mean square of the slope at which the rounding of x reaches the product.
SLOPE_POWER = 0.3
# One element of the Mul takes as long as this many of a layer's multiplications.
MUL_COST = 20
# Noise is a share of the signal's power. The Mul must halve it, remove this much of it, and
# remove that much for each share of the model's time that it adds.
LEAST_REMOVED, REMOVED_FOR_TIME = 1e-3, 0.5
# With more noise than this, placement keeps the layers float, which is more faithful.
RUINED = 0.1


def choose_gated_factors(readers: list[Reader], halves: Sequence[ChannelStatistics]) -> Choice:
    """`halves` describe x on two halves of the samples."""
    x = halves[0] + halves[1]

    def noise(factors: np.ndarray, least: float = -np.inf) -> float:
        span = (x.maximum / factors).max() - max((x.minimum / factors).min(), least)
        rounding = SLOPE_POWER * (span * factors / ACTIVATION_STEPS) ** 2 / 12
        return sum((r.noise(factors) + float(rounding @ r.energy)) / r.signal for r in readers)

    scores = {p: sum(noise(_factors(half, p)) for half in halves) / 2 for p in STRENGTHS}
    strength = min(scores, key=scores.__getitem__)
    before = noise(np.ones(len(x.maximum)), SHUT)
    rule = f"activation ranges ^ {strength}, through the gate"
    return Choice(rule, _factors(x, strength), before, scores[strength])


def _factors(x: ChannelStatistics, strength: float) -> np.ndarray:
    """Whole steps of a power of two, which every 8-bit scheme holds exactly."""
    wanted = relative(np.maximum(x.maximum, -x.minimum)) ** strength
    return np.asarray(np.ceil(wanted / wanted.max() * EXACT_STEPS) / (EXACT_STEPS + 1))


def is_worth_a_mul(choice: Choice, time_share: float) -> bool:
    least = max(choice.noise, LEAST_REMOVED, REMOVED_FOR_TIME * time_share)
    return choice.noise_before < RUINED and choice.noise_before - choice.noise >= least


def time_shares(
    model: ir.Model, samples: Samples, providers: Sequence[str]
) -> dict[ir.Node, float]:
    """For each layer, the share of the model's time that a Mul of its output would add."""
    layers = {edit.name(layer.output): layer for layer in layers_of(model.graph)}
    first = samples.select([0])
    (arrays,) = observe(model, list(layers), first, lambda _, arrays: arrays, "Sizing", providers)
    total = sum(arrays[name].size * layer.fan_in for name, layer in layers.items())
    return {x.node: MUL_COST * arrays[name].size / max(total, 1) for name, x in layers.items()}
