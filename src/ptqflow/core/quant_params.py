"""The codes that a tensor may take (a scheme), and what they stand for (a grid)."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from ptqflow.core.dtypes import DTYPES

ActivationType = Literal["uint8", "int8", "uint16", "int16", "float8"]
WeightType = Literal["int8", "uint8", "int4", "float8"]
IntegerType = ActivationType | WeightType

# Products of two scales must stay normal float32 numbers.
MIN_SCALE = 2.0**-60
# Every 8-bit type has this many codes on each side of its middle.
EXACT_STEPS = 127
# E4M3 has three bits after its leading one, and steps of 2^-9 near zero.
MAX_FLOAT8, FLOAT8_BITS, FINEST_FLOAT8 = 448, 3, 2.0**-9
# Elements of a large matrix that are worked on at once.
PIECE = 1 << 20


@dataclass(frozen=True)
class Scheme:
    dtype: IntegerType
    symmetric: bool
    # Codes stay within this distance of the type's middle. None takes the whole type.
    reach: int | None = None
    power_of_two: bool = False

    @property
    def bits(self) -> int:
        return DTYPES[self.dtype].bits

    @property
    def storage(self) -> str:
        """The numpy type that holds codes."""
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
        """The nearest codes, were there no limits."""
        if self.is_uniform:
            return np.asarray(np.rint(steps))
        spacing = self.spacing(steps)
        return np.asarray(np.rint(steps / spacing) * spacing)

    def spacing(self, steps: np.ndarray) -> np.ndarray | float:
        """The distance between the codes around these."""
        if self.is_uniform:
            return 1.0
        exponent = np.frexp(steps)[1] - 1 - FLOAT8_BITS
        return np.asarray(np.maximum(np.ldexp(np.float32(1), exponent), FINEST_FLOAT8))

    def fit(self, low: ArrayLike, high: ArrayLike, min_scale: ArrayLike = 0.0) -> "QuantParams":
        """The finest grid that holds zero exactly and spans [low, high], element by element."""
        below = -np.minimum(np.asarray(low, np.float64), 0)
        above = np.maximum(np.asarray(high, np.float64), 0)
        first, last = self.limits
        if self.symmetric:
            # An unsigned activation that is never negative needs no codes under zero.
            unsigned = (first == 0 and self.reach is None) & (below == 0)
            zero_point = np.where(unsigned, first, self.middle)
            scale = np.maximum(below, above) / (last - zero_point)
        else:
            scale = (below + above) / (last - first)
        scale = np.maximum(np.maximum(scale, min_scale), MIN_SCALE)
        if self.power_of_two:
            scale = np.exp2(np.ceil(np.log2(scale)))
        if not self.symmetric:
            zero_point = first + np.rint(below / scale)
        zero_point = np.broadcast_to(zero_point, scale.shape)
        return QuantParams(
            self, np.asarray(scale, np.float32), np.asarray(zero_point, self.storage)
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "dtype": self.dtype,
            "symmetric": self.symmetric,
            "reach": self.reach,
            "power_of_two": self.power_of_two,
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Scheme":
        if entry["dtype"] not in (*get_args(ActivationType), *get_args(WeightType)):
            raise ValueError(f"{entry['dtype']} is no type of codes")
        return cls(entry["dtype"], entry["symmetric"], entry["reach"], entry["power_of_two"])


@dataclass(frozen=True, eq=False)
class QuantParams:
    """Code q stands for (q - zero_point) * scale. Both broadcast against the values."""

    scheme: Scheme
    scale: np.ndarray
    zero_point: np.ndarray
    # If set, how many values along the last axis each scale and zero point serves.
    blocks: tuple[int, ...] | None = None

    def expand_blocks(self, part: slice | np.ndarray = slice(None)) -> "QuantParams":
        """The same with no blocks, for a part of the last axis."""
        if self.blocks is None:
            return self
        counts = np.bincount(
            np.repeat(np.arange(len(self.blocks)), self.blocks)[part], minlength=len(self.blocks)
        )
        return QuantParams(
            self.scheme, self.scale.repeat(counts, -1), self.zero_point.repeat(counts, -1)
        )

    def rows(self, part: slice) -> "QuantParams":
        """That of some rows of a (groups, rows, columns) matrix."""
        if self.scale.ndim < 2 or self.scale.shape[-2] == 1:
            return self
        terms = self.scale[..., part, :], self.zero_point[..., part, :]
        return QuantParams(self.scheme, *terms, self.blocks)

    def quantize(self, values: ArrayLike) -> np.ndarray:
        values = np.asarray(values, np.float32)
        if values.ndim == 3 and values.size > PIECE and values.shape[1] > 1:
            parts = row_strips(values)
            return np.concatenate([self.rows(p).quantize(values[:, p]) for p in parts], axis=1)
        qparams = self.expand_blocks()
        with np.errstate(over="ignore"):
            steps = values / qparams.scale
        qvalues = self.scheme.nearest(steps) + qparams.zero_point
        return np.asarray(np.clip(qvalues, *self.scheme.limits), self.scheme.storage)

    def dequantize(self, qvalues: np.ndarray) -> np.ndarray:
        qparams = self.expand_blocks()
        return np.asarray((qvalues.astype(np.float32) - qparams.zero_point) * qparams.scale)

    def fake_quantize(self, values: ArrayLike) -> np.ndarray:
        return self.dequantize(self.quantize(values))

    def clamps_to(self, low: float, high: float) -> bool:
        """Whether clipping to [low, high] first would change no code."""
        return tuple(self.quantize([low, high])) == self.scheme.limits

    def to_json(self) -> dict[str, Any]:
        numbers = {"scale": self.scale.tolist(), "zero_point": self.zero_point.tolist()}
        return self.scheme.to_json() | numbers | ({"blocks": self.blocks} if self.blocks else {})

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "QuantParams":
        scheme, scale = Scheme.from_json(entry), np.asarray(entry["scale"], np.float32)
        zero_point = np.asarray(entry["zero_point"], scheme.storage)
        if scale.shape != zero_point.shape or not (np.isfinite(scale) & (scale > 0)).all():
            raise ValueError("a grid needs one positive scale for each zero point")
        return cls(scheme, scale, zero_point, tuple(entry.get("blocks", ())) or None)


def row_strips(matrix: np.ndarray, elements: int = PIECE) -> list[slice]:
    """Pieces of a (groups, rows, columns) matrix, so that no step needs a copy of the whole."""
    count = max(1, elements // max(matrix[:, :1].size, 1))
    return [slice(start, start + count) for start in range(0, matrix.shape[1], count)]


def block_lengths(length: int, size: int) -> tuple[int, ...] | None:
    """None if not even one block is whole."""
    lengths = tuple(min(size, length - start) for start in range(0, length, size))
    return lengths if length >= size else None


def reduce_blocks(ufunc: np.ufunc, values: np.ndarray, blocks: tuple[int, ...]) -> np.ndarray:
    return np.asarray(ufunc.reduceat(values, np.cumsum([0, *blocks[:-1]]), axis=-1))


def exact_step(values: np.ndarray) -> float | None:
    """A scale at which codes around a type's middle give these numbers to the last bit."""
    peak = np.abs(values).max(initial=0)
    if values.size == 1 or not peak:
        return float(peak or 1)
    step = np.float32(peak / EXACT_STEPS)
    is_exact = step >= MIN_SCALE and (np.rint(values / step) * step == values).all()
    return float(step) if is_exact else None


def dynamic_qparams(values: np.ndarray) -> QuantParams:
    """The grid that DynamicQuantizeLinear gives these values."""
    return Scheme("uint8", symmetric=False).fit(values.min(initial=0), values.max(initial=0))
