"""Affine quantization, as ONNX's QuantizeLinear and DequantizeLinear compute it.

    q = clip(round(x / scale) + zero_point, qmin, qmax)        x ~ (q - zero_point) * scale

A `Scheme` fixes the type and (qmin, qmax). Fitting it to a range gives the `QuantParams`.
"""

from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from ptqflow.core.dtypes import DTYPES
from ptqflow.core.weight_pairs import limit_pairs, pair_sums

ActivationType = Literal["uint8", "int8", "uint16", "int16", "float8"]
WeightType = Literal["int8", "uint8", "int4", "float8"]
IntegerType = ActivationType | WeightType

# The smallest scale. It keeps the product of two scales, such as a bias's scale, from underflowing.
MIN_SCALE = 2.0**-60
# The steps from zero to the peak in `exact_step`. Both int8 and uint8 have room for -127 to 127.
EXACT_STEPS = 127
# For float8 (E4M3): the largest value, the mantissa's bits, and the spacing of values near zero.
MAX_FLOAT8, FLOAT8_BITS, MIN_FLOAT8_STEP = 448, 3, 2.0**-9
# For float16: the largest value, the significant bits, and the spacing of values near zero.
MAX_FLOAT16, FLOAT16_BITS, MIN_FLOAT16_STEP = 65504, 11, 2.0**-24
# A row gets float16 scales only if its largest is at least this. It then has 6 significant bits.
MIN_FLOAT16_SCALE = 2.0**-18
# Elements per strip of rows. A large matrix is processed strip by strip, to limit temporary arrays.
STRIP_ELEMENTS = 1 << 20
# The fields of a `Scheme` that are stored only if they are set.
FLAGS = ("paired", "float16_scales", "signed_scales")


@dataclass(frozen=True)
class Scheme:
    dtype: IntegerType
    symmetric: bool
    # If set, quantized values stay within this distance of `middle`: 127 gives int8 -127 to 127.
    reach: int | None = None
    power_of_two: bool = False
    # The sum of each two neighbours in a row of weights is limited too. See `weight_pairs.py`.
    paired: bool = False
    # The scales of a row's blocks are float16 numbers, unless they are too large or too small.
    float16_scales: bool = False
    # A symmetric scale may be negative, so that a peak of either sign can use int4's extra -8.
    signed_scales: bool = False

    @property
    def bits(self) -> int:
        return DTYPES[self.dtype].bits

    @property
    def storage(self) -> str:
        """The numpy type that holds the quantized values."""
        return DTYPES[self.dtype].storage

    @property
    def middle(self) -> int:
        return 0 if DTYPES[self.dtype].signed else 1 << (self.bits - 1)

    @property
    def is_uniform(self) -> bool:
        return self.dtype != "float8"

    @property
    def limits(self) -> tuple[int, int]:
        if not self.is_uniform:
            return -MAX_FLOAT8, MAX_FLOAT8
        if self.reach is None:
            half = 1 << (self.bits - 1)
            return self.middle - half, self.middle + half - 1
        return self.middle - self.reach, self.middle + self.reach

    def nearest(self, steps: np.ndarray) -> np.ndarray:
        """Round `steps`, which is x / scale, to the values of the type, without clipping."""
        if self.is_uniform:
            return np.asarray(np.rint(steps))
        spacing = self.spacing(steps)
        return np.asarray(np.rint(steps / spacing) * spacing)

    def spacing(self, steps: np.ndarray) -> np.ndarray | float:
        """The distance between the type's values near each x / scale."""
        if self.is_uniform:
            return 1.0
        exponent = np.frexp(steps)[1] - 1 - FLOAT8_BITS
        return np.asarray(np.maximum(np.ldexp(np.float32(1), exponent), MIN_FLOAT8_STEP))

    def row_ranges(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value that each row's scale has to cover."""
        low, high = matrix.min(-1, keepdims=True), matrix.max(-1, keepdims=True)
        if self.paired:
            sums = pair_sums(matrix)
            low = np.minimum(low, sums.min(-1, keepdims=True)).clip(max=0)
            high = np.maximum(high, sums.max(-1, keepdims=True)).clip(min=0)
        return low, high

    def fit(self, low: ArrayLike, high: ArrayLike, min_scale: ArrayLike = 0.0) -> "QuantParams":
        """The smallest scales that cover [low, high] and represent 0 exactly, elementwise."""
        below = -np.minimum(np.asarray(low, np.float64), 0)
        above = np.maximum(np.asarray(high, np.float64), 0)
        qmin, qmax = self.limits
        if self.signed_scales:
            zero_point = np.zeros(())
            scale = np.maximum(np.maximum(below, above) / -qmin, np.minimum(below, above) / qmax)
        elif self.symmetric:
            # An unsigned activation that is never negative can use the whole type.
            unsigned = (qmin == 0 and self.reach is None) & (below == 0)
            zero_point = np.where(unsigned, qmin, self.middle)
            scale = np.maximum(below, above) / (qmax - zero_point)
        else:
            scale = (below + above) / (qmax - qmin)
        scale = np.maximum(np.maximum(scale, min_scale), MIN_SCALE)
        if self.power_of_two:
            scale = np.exp2(np.ceil(np.log2(scale)))
        if self.float16_scales:
            scale = _up_to_float16(scale)
        if self.signed_scales:
            scale = np.where(above > below, -scale, scale)
        if not self.symmetric:
            zero_point = qmin + np.rint(below / scale)
        zero_point = np.asarray(np.broadcast_to(zero_point, scale.shape), self.storage)
        return QuantParams(self, np.asarray(scale, np.float32), zero_point)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in FLAGS}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Scheme":
        if entry["dtype"] not in (*get_args(ActivationType), *get_args(WeightType)):
            raise ValueError(f"{entry['dtype']} is not a quantized type")
        flags = {flag: bool(entry.get(flag)) for flag in FLAGS}
        return cls(
            entry["dtype"], entry["symmetric"], entry["reach"], entry["power_of_two"], **flags
        )


@dataclass(frozen=True, eq=False)
class QuantParams:
    """A scale and zero point per tensor, channel or block. Both broadcast against the values."""

    scheme: Scheme
    scale: np.ndarray
    zero_point: np.ndarray
    # For per-block quantization, the length of each block along the last axis.
    blocks: tuple[int, ...] | None = None

    @property
    def stored_scale(self) -> np.ndarray:
        """The scales in float16 if the scheme asks for that and all fit, and else in float32."""
        with np.errstate(over="ignore"):
            half = self.scale.astype(np.float16) if self.scheme.float16_scales else self.scale
        return half if np.array_equal(half, self.scale) else self.scale

    def expand_blocks(self, columns: slice | np.ndarray = slice(None)) -> "QuantParams":
        """Turn per-block parameters into one scale and zero point for each of `columns`."""
        if self.blocks is None:
            return self
        block_of_column = np.repeat(np.arange(len(self.blocks)), self.blocks)
        counts = np.bincount(block_of_column[columns], minlength=len(self.blocks))
        scale, zero_point = self.scale.repeat(counts, -1), self.zero_point.repeat(counts, -1)
        return QuantParams(self.scheme, scale, zero_point)

    def rows(self, strip: slice) -> "QuantParams":
        """The parameters for some rows of a (groups, rows, columns) matrix."""
        if self.scale.ndim < 2 or self.scale.shape[-2] == 1:
            return self
        scale, zero_point = self.scale[..., strip, :], self.zero_point[..., strip, :]
        return QuantParams(self.scheme, scale, zero_point, self.blocks)

    def quantize(self, values: ArrayLike) -> np.ndarray:
        values = np.asarray(values, np.float32)
        if values.ndim == 3 and values.size > STRIP_ELEMENTS and values.shape[1] > 1:
            strips = row_strips(values)
            return np.concatenate([self.rows(s).quantize(values[:, s]) for s in strips], axis=1)
        qparams = self.expand_blocks()
        with np.errstate(over="ignore"):
            steps = values / qparams.scale
        qvalues = self.scheme.nearest(steps) + qparams.zero_point
        qvalues = np.asarray(np.clip(qvalues, *self.scheme.limits), self.scheme.storage)
        return limit_pairs(qvalues) if self.scheme.paired else qvalues

    def dequantize(self, qvalues: np.ndarray) -> np.ndarray:
        qparams = self.expand_blocks()
        return np.asarray((qvalues.astype(np.float32) - qparams.zero_point) * qparams.scale)

    def fake_quantize(self, values: ArrayLike) -> np.ndarray:
        return self.dequantize(self.quantize(values))

    def clamps_to(self, low: float, high: float) -> bool:
        """Whether quantizing already clips to [low, high], so that a Clip to it is redundant."""
        return tuple(self.quantize([low, high])) == self.scheme.limits

    def to_json(self) -> dict[str, Any]:
        numbers = {"scale": self.scale.tolist(), "zero_point": self.zero_point.tolist()}
        return self.scheme.to_json() | numbers | ({"blocks": self.blocks} if self.blocks else {})

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "QuantParams":
        scheme, scale = Scheme.from_json(entry), np.asarray(entry["scale"], np.float32)
        zero_point = np.asarray(entry["zero_point"], scheme.storage)
        size = np.abs(scale) if scheme.signed_scales else scale
        if scale.shape != zero_point.shape or not (np.isfinite(size) & (size > 0)).all():
            raise ValueError("each zero point needs one positive scale")
        return cls(scheme, scale, zero_point, tuple(entry.get("blocks", ())) or None)


def _up_to_float16(scale: np.ndarray) -> np.ndarray:
    """Round up each row of scales that suits float16. A row of zeros takes any scale."""
    peaks = scale.max(-1, keepdims=True)
    fits = (peaks <= MAX_FLOAT16) & ((peaks >= MIN_FLOAT16_SCALE) | (peaks == MIN_SCALE))
    step = np.maximum(np.ldexp(1.0, np.frexp(scale)[1] - FLOAT16_BITS), MIN_FLOAT16_STEP)
    return np.where(fits, np.ceil(scale / step) * step, scale)


def row_strips(matrix: np.ndarray, elements: int = STRIP_ELEMENTS) -> list[slice]:
    """Slice the rows of a (groups, rows, columns) matrix into strips of about `elements`."""
    count = max(1, elements // max(matrix[:, :1].size, 1))
    return [slice(start, start + count) for start in range(0, matrix.shape[1], count)]


def block_lengths(length: int, size: int) -> tuple[int, ...] | None:
    """Cut `length` into blocks of `size` and a remainder. Return None if `length` < `size`."""
    lengths = tuple(min(size, length - start) for start in range(0, length, size))
    return lengths if length >= size else None


def reduce_blocks(ufunc: np.ufunc, values: np.ndarray, blocks: tuple[int, ...]) -> np.ndarray:
    return np.asarray(ufunc.reduceat(values, np.cumsum([0, *blocks[:-1]]), axis=-1))


def exact_step(values: np.ndarray) -> float | None:
    """Return a symmetric 8-bit scale that stores `values` exactly, or None if none is found."""
    peak = np.abs(values).max(initial=0)
    if values.size == 1 or not peak:
        return float(peak or 1)
    step = np.float32(peak / EXACT_STEPS)
    is_exact = step >= MIN_SCALE and (np.rint(values / step) * step == values).all()
    return float(step) if is_exact else None


def common_step(array: np.ndarray) -> float:
    """Return a step whose multiples hold all of a grid of anchors or strides in 8 bits, or 0."""
    values = np.union1d(array, [0])
    step = float(np.diff(values).min()) if len(values) > 2 else 0.0
    return step if step and np.ptp(values) / step < 2**8 and not (values % step).any() else 0.0


def dynamic_qparams(values: np.ndarray) -> QuantParams:
    """The parameters that DynamicQuantizeLinear computes for these values."""
    return Scheme("uint8", symmetric=False).fit(values.min(initial=0), values.max(initial=0))
