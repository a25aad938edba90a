"""How much of a tensor's rounding error reaches the outputs.

With g the gradient of the outputs along a random direction, errors e that are independent of each
other give the outputs an expected noise power of sum(g^2 e^2). Summing g^2 by the size of the value
that it belongs to prices any grid afterwards: clipping, and small values that round to zero, too.

Noise is always a share of the output's own power, so 0.001 is an SQNR of 30 dB.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ptqflow.core.quant_params import QuantParams, dynamic_qparams
from ptqflow.utils.files import parsing, read_arrays

# A bin is a float32's sign, exponent and three leading bits: eight bins for each doubling.
DROPPED_BITS = 20
BINS = 1 << (32 - DROPPED_BITS)
# np.bincount copies its inputs to 64 bits, and this many stay in the cache.
CHUNK = 2**16
_CENTRES = np.nan_to_num(
    ((np.arange(BINS, dtype=np.uint32) * 2 + 1) << (DROPPED_BITS - 1)).view(np.float32)
).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Sensitivity:
    # The sum of g^2 over the values in each bin.
    power: np.ndarray
    # The noise of an 8-bit grid that is measured anew in each run.
    dynamic_noise: float

    @classmethod
    def of(cls, values: np.ndarray, squared_gradient: np.ndarray) -> "Sensitivity":
        bits = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint32)
        power, weights = np.zeros(BINS), squared_gradient.reshape(-1)
        for start in range(0, bits.size, CHUNK):
            chunk = slice(start, start + CHUNK)
            power += np.bincount(bits[chunk] >> DROPPED_BITS, weights[chunk], BINS)
        # Every grid holds zero exactly.
        power[[0, BINS // 2]] = 0
        ends = np.nan_to_num([values.min(initial=0), values.max(initial=0)])
        return cls(power, _rounding_noise(power, _CENTRES, float(dynamic_qparams(ends).scale)))

    def __add__(self, other: "Sensitivity") -> "Sensitivity":
        return Sensitivity(self.power + other.power, self.dynamic_noise + other.dynamic_noise)

    def times(self, factor: float) -> "Sensitivity":
        return Sensitivity(factor * self.power, factor * self.dynamic_noise)

    def of_relative_error(self, variance: float) -> float:
        return variance * float(self.power @ np.square(_CENTRES))

    def noise(self, qparams: QuantParams, minimum: float, maximum: float) -> float:
        """Of a fixed grid, for a tensor with these extremes."""
        bins = np.flatnonzero(self.power)
        power, x = self.power[bins], np.clip(_CENTRES[bins], minimum, maximum)
        # The grid of an attention mask may end past the largest float.
        with np.errstate(over="ignore"):
            clipped = x - np.clip(x, *qparams.dequantize(np.array(qparams.scheme.limits)))
        step = float(qparams.scale) * qparams.scheme.spacing(x / float(qparams.scale))
        return _rounding_noise(power, x, step) + float(power @ np.square(clipped))


@dataclass(frozen=True)
class Sensitivities:
    """Of a whole model. What reaches no output is missing."""

    # By tensor name.
    activations: dict[str, Sensitivity]
    # By layer name, where other nodes read the layer's input too: through this layer alone.
    inputs: dict[str, Sensitivity]
    # By layer name: each output channel's noise from errors of variance 1 in its weights.
    weights: dict[str, np.ndarray]
    # By the name of a node that is no layer: the noise of its large constants in 8 bits.
    constants: dict[str, float] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        arrays = {}
        for kind, entries in (("activation", self.activations), ("input", self.inputs)):
            arrays[f"{kind}_names"] = np.array(list(entries), str)
            arrays[f"{kind}_power"] = np.array([entry.power for entry in entries.values()])
            arrays[f"{kind}_dynamic"] = np.array([e.dynamic_noise for e in entries.values()])
        arrays["weight_names"] = np.array(list(self.weights), str)
        arrays |= {f"weight_{n}": channels for n, channels in enumerate(self.weights.values())}
        arrays["constant_names"] = np.array(list(self.constants), str)
        arrays["constant_noise"] = np.array(list(self.constants.values()), float)
        np.savez_compressed(path, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Sensitivities":
        arrays = read_arrays(path)

        def entries(kind: str) -> dict[str, Sensitivity]:
            columns = (arrays[f"{kind}_{key}"] for key in ("names", "power", "dynamic"))
            return {str(n): Sensitivity(p, float(d)) for n, p, d in zip(*columns, strict=True)}

        with parsing(path):
            weights = {
                str(name): arrays[f"weight_{n}"] for n, name in enumerate(arrays["weight_names"])
            }
            noises = zip(
                *(arrays.get(f"constant_{k}", ()) for k in ("names", "noise")), strict=True
            )
            constants = {str(name): float(noise) for name, noise in noises}
            return cls(entries("activation"), entries("input"), weights, constants)


def _rounding_noise(power: np.ndarray, x: np.ndarray, step: np.ndarray | float) -> float:
    """A value much nearer to zero than a step loses only itself."""
    return float(power @ np.minimum(np.square(x), step**2 / 12))
