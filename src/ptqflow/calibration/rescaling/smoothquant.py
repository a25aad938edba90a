"""SmoothQuant (Xiao et al., 2022, arXiv:2211.10438), with a search for its exponent.

    Y = (X / s) (s W),    s_j = max|X_j|^alpha / max|W_j|^(1 - alpha)

j is an input channel. In the code, `activation` is max|X_j| and `weight` is max|W_j|, each divided
by its median over j. The search also tries s = activation^p and cross-layer equalization's factors,
and keeps the formula with the least predicted noise.
"""

import numpy as np

from ptqflow.calibration.options import RescaleOptions
from ptqflow.calibration.rescaling.equalization import equalizing_factors
from ptqflow.calibration.rescaling.noise import Choice, Consumer, relative
from ptqflow.core.statistics import ChannelStatistics
from ptqflow.transforms.channel_groups import ChannelGroup

# Around the paper's default of 0.5. A larger alpha moves more of the range into the weights.
ALPHAS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
# The exponents p in s = activation^p. 0 would change nothing, and 1 would make all ranges equal.
POWERS = (0.25, 0.5, 0.75)


def choose_factors(
    group: ChannelGroup, consumers: list[Consumer], signals: list[float], options: RescaleOptions
) -> Choice:
    """Choose the factors that give the least noise / signal, summed over the consuming layers."""
    fixed_alpha = None if group.producers else options.smooth_alpha
    alphas, powers = (ALPHAS, POWERS) if fixed_alpha is None else ([fixed_alpha], ())

    def noise(s: np.ndarray) -> float:
        return sum(c.noise(s) / signal for c, signal in zip(consumers, signals, strict=True))

    def candidates(inputs: list[ChannelStatistics]) -> dict[str, np.ndarray]:
        """The factors that each formula gives."""
        activation = relative(np.max([np.maximum(X.maximum, -X.minimum) for X in inputs], 0))
        weight = relative(np.max([c.weight_peaks.max(1).reshape(-1) for c in consumers], 0))
        factors = {f"alpha {alpha}": activation**alpha / weight ** (1 - alpha) for alpha in alphas}
        factors |= {f"activation ranges ^ {p}": activation**p for p in powers}
        if not group.producers:
            return factors
        data_free = {"weight ranges": equalizing_factors(group, weight)}
        return data_free if options.equalize == "weights" else data_free | factors

    # Each formula is fitted on half of the samples and scored on all, which exposes overfitting.
    first, second = (candidates([consumer.halves[n] for consumer in consumers]) for n in (0, 1))
    scores = {rule: (noise(first[rule]) + noise(second[rule])) / 2 for rule in first}
    rule = min(scores, key=scores.__getitem__)
    factors = candidates([consumer.whole for consumer in consumers])[rule]
    return Choice(rule, factors, noise(np.ones(group.channels)), scores[rule])
