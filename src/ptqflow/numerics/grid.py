"""The integers that a tensor may take (a scheme), and what they stand for (a grid)."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

IntegerType = Literal["int8", "uint8"]

# Products of two scales must stay normal float32 numbers.
SMALLEST_SCALE = 2.0**-60


@dataclass(frozen=True)
class Scheme:
    dtype: IntegerType
    symmetric: bool
    # Codes stay within this distance of the type's middle. None takes the whole type.
    reach: int | None = None

    @property
    def middle(self) -> int:
        return 0 if self.dtype == "int8" else 128

    @property
    def limits(self) -> tuple[int, int]:
        if self.reach is None:
            return self.middle - 128, self.middle + 127
        return self.middle - self.reach, self.middle + self.reach

    def fit(self, low: ArrayLike, high: ArrayLike, least_scale: ArrayLike = 0.0) -> "Grid":
        """The finest grid that holds zero exactly and spans [low, high], element by element."""
        below = -np.minimum(np.asarray(low, np.float64), 0)
        above = np.maximum(np.asarray(high, np.float64), 0)
        first, last = self.limits
        if self.symmetric:
            # An unsigned activation that is never negative needs no codes under zero.
            unsigned = (self.dtype == "uint8" and self.reach is None) & (below == 0)
            zero_point = np.where(unsigned, first, self.middle)
            scale = np.maximum(below, above) / (last - zero_point)
        else:
            scale = (below + above) / (last - first)
        scale = np.maximum(np.maximum(scale, least_scale), SMALLEST_SCALE)
        if not self.symmetric:
            zero_point = first + np.rint(below / scale)
        zero_point = np.broadcast_to(zero_point, scale.shape)
        return Grid(self, np.asarray(scale, np.float32), np.asarray(zero_point, self.dtype))


@dataclass(frozen=True, eq=False)
class Grid:
    """Code q stands for (q - zero_point) * scale. Both broadcast against the values."""

    scheme: Scheme
    scale: np.ndarray
    zero_point: np.ndarray

    def quantize(self, values: ArrayLike) -> np.ndarray:
        with np.errstate(over="ignore"):
            codes = np.rint(np.asarray(values, np.float32) / self.scale) + self.zero_point
        return np.asarray(np.clip(codes, *self.scheme.limits), self.scheme.dtype)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray((codes.astype(np.float32) - self.zero_point) * self.scale)

    def snap(self, values: ArrayLike) -> np.ndarray:
        return self.dequantize(self.quantize(values))

    def clamps_to(self, low: float, high: float) -> bool:
        """Whether clipping to [low, high] first would change no code."""
        return tuple(self.quantize([low, high])) == self.scheme.limits

    def to_json(self) -> dict[str, Any]:
        numbers = {"scale": self.scale.tolist(), "zero_point": self.zero_point.tolist()}
        return vars(self.scheme) | numbers

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Grid":
        scheme = Scheme(entry["dtype"], entry["symmetric"], entry["reach"])
        scale = np.asarray(entry["scale"], np.float32)
        return cls(scheme, scale, np.asarray(entry["zero_point"], scheme.dtype))


def dynamic_grid(values: np.ndarray) -> Grid:
    """The grid that DynamicQuantizeLinear gives these values."""
    return Scheme("uint8", symmetric=False).fit(values.min(initial=0), values.max(initial=0))
