"""Normalize pixels into a model's input."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Scaling:
    """Normalizes pixels when samples are read back, so that images can be stored as bytes."""

    divisor: float
    mean: Sequence[float]
    std: Sequence[float]
    channel_axis: int
    dtype: str
    # The images' bit depth, if over 8. Such images are stored as floats from 0 to 255.
    bit_depth: int | None = None

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        shape = [-1 if axis == self.channel_axis else 1 for axis in range(pixels.ndim)]
        mean, std = (np.array(terms, np.float32).reshape(shape) for terms in (self.mean, self.std))
        values = (pixels.astype(np.float32) / np.float32(self.divisor) - mean) / std
        if pixels.dtype.kind == "f" and np.dtype(self.dtype).kind in "iu":
            limits = np.iinfo(self.dtype)
            values = np.rint(values).clip(limits.min, limits.max)
        return np.asarray(values, self.dtype)

    def to_json(self) -> dict[str, Any]:
        content = asdict(self) | {"mean": list(self.mean), "std": list(self.std)}
        # Omit an unset bit_depth, so that samples stored before that field existed hash the same.
        return {key: value for key, value in content.items() if value is not None}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Scaling":
        content = content | {key: tuple(content[key]) for key in ("mean", "std")}
        return cls(**content)
