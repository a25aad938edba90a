"""How much of a tensor's rounding error reaches the outputs.

Multiply the outputs by random signs and sum them. Let g be that sum's gradient at a tensor element.
Independent errors e in the elements give the outputs an expected noise power of sum(g^2 e^2).
`Sensitivity.power` is a histogram of the elements' values, weighted by g^2. An element's e depends
only on its value, so the histogram gives the noise of any scale and zero point, clipping included.

Noise is relative to the outputs' power, so 0.001 is an SQNR of 30 dB.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ptqflow.core.quant_params import QuantParams, dynamic_qparams
from ptqflow.utils.files import parsing, read_arrays

# A value's bin is its float32 sign, exponent and first three mantissa bits: 8 bins per power of 2.
DROPPED_BITS = 20
BINS = 1 << (32 - DROPPED_BITS)
# Values per call of np.bincount. It makes 64-bit copies, which at this length fit the CPU's cache.
CHUNK = 2**16
_CENTRE_BITS = (np.arange(BINS, dtype=np.uint32) * 2 + 1) << (DROPPED_BITS - 1)
_CENTRES = np.nan_to_num(_CENTRE_BITS.view(np.float32)).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Sensitivity:
    # The sum of g^2 over the values in each bin.
    power: np.ndarray
    # The noise under dynamic 8-bit quantization, whose range differs from run to run.
    dynamic_noise: float

    @classmethod
    def of(cls, values: np.ndarray, squared_gradient: np.ndarray) -> "Sensitivity":
        bits = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint32)
        power, weights = np.zeros(BINS), squared_gradient.reshape(-1)
        for start in range(0, bits.size, CHUNK):
            chunk = slice(start, start + CHUNK)
            power += np.bincount(bits[chunk] >> DROPPED_BITS, weights[chunk], BINS)
        # +0 and -0 are always quantized exactly.
        power[[0, BINS // 2]] = 0
        extremes = np.nan_to_num([values.min(initial=0), values.max(initial=0)])
        return cls(power, _rounding_noise(power, _CENTRES, float(dynamic_qparams(extremes).scale)))

    def __add__(self, other: "Sensitivity") -> "Sensitivity":
        return Sensitivity(self.power + other.power, self.dynamic_noise + other.dynamic_noise)

    def times(self, factor: float) -> "Sensitivity":
        return Sensitivity(factor * self.power, factor * self.dynamic_noise)

    def of_relative_error(self, variance: float) -> float:
        """The noise from relative errors of this variance, such as those of rounding to float16."""
        return variance * float(self.power @ np.square(_CENTRES))

    def noise(self, qparams: QuantParams, minimum: float, maximum: float) -> float:
        """The noise under static quantization, for a tensor with these extremes."""
        bins = np.flatnonzero(self.power)
        power, x = self.power[bins], np.clip(_CENTRES[bins], minimum, maximum)
        # An attention mask may hold -3.4e38, so dequantizing the range's ends can overflow float32.
        with np.errstate(over="ignore"):
            clipped = x - np.clip(x, *qparams.dequantize(np.array(qparams.scheme.limits)))
        step = float(qparams.scale) * qparams.scheme.spacing(x / float(qparams.scale))
        return _rounding_noise(power, x, step) + float(power @ np.square(clipped))


@dataclass(frozen=True)
class Sensitivities:
    """A whole model's sensitivities. A tensor that affects no output has no entry."""

    # By tensor name.
    activations: dict[str, Sensitivity]
    # By layer name: its input's sensitivity through that layer alone, if other nodes read it too.
    inputs: dict[str, Sensitivity]
    # By layer name: for each output channel, the noise if its weights had errors of variance 1.
    weights: dict[str, np.ndarray]
    # By node name, for nodes other than layers: the noise from 8-bit copies of large constants.
    constants: dict[str, float]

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
            layers = arrays["weight_names"].tolist()
            weights = {name: arrays[f"weight_{n}"] for n, name in enumerate(layers)}
            names, noises = arrays.get("constant_names", ()), arrays.get("constant_noise", ())
            constants = {str(name): float(noise) for name, noise in zip(names, noises, strict=True)}
            return cls(entries("activation"), entries("input"), weights, constants)


def _rounding_noise(power: np.ndarray, x: np.ndarray, step: np.ndarray | float) -> float:
    """The squared rounding error is step^2 / 12, or x^2 for a tiny x that rounds to 0."""
    return float(power @ np.minimum(np.square(x), step**2 / 12))
