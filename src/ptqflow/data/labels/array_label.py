"""A label that is an array, such as a mask. It is compressed, since a data set has many."""

import dataclasses
import hashlib
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptqflow.utils.spool import Slot, Spool

# Top, left, bottom and right, as fractions of the model's input.
Window = tuple[float, ...]
WHOLE = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class ArrayLabel:
    """Read it with `numpy.asarray`. The bytes stay in memory until `moved_to` puts them on disk."""

    shape: tuple[int, ...]
    dtype: str
    digest: str
    # The part of the model's input that the label covers. Letterbox padding lies outside it.
    window: Window
    _content: bytes | tuple[Spool, Slot]

    @classmethod
    def of(cls, array: np.ndarray, window: Window = WHOLE) -> "ArrayLabel":
        data = array.tobytes()
        digest = hashlib.sha256(data).hexdigest()[:16]
        return cls(array.shape, array.dtype.str, digest, window, zlib.compress(data, 1))

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        data = bytearray(zlib.decompress(self._compressed().data))
        return np.frombuffer(data, self.dtype).reshape(self.shape)

    def moved_to(self, spool: Spool) -> "ArrayLabel":
        return dataclasses.replace(self, _content=(spool, spool.append(self._compressed())))

    def to_json(self) -> dict[str, Any]:
        assert isinstance(self._content, tuple)
        slot = self._content[1]
        fields = {key: getattr(self, key) for key in ("shape", "dtype", "digest", "window")}
        return fields | {"bytes": [slot.offset, *slot.shape]}

    @classmethod
    def from_json(cls, content: dict[str, Any], spool: Spool) -> "ArrayLabel":
        offset, length = content["bytes"]
        shape, window = tuple(content["shape"]), tuple(content["window"])
        stored = spool, Slot(offset, (length,), "|u1")
        return cls(shape, content["dtype"], content["digest"], window, stored)

    def _compressed(self) -> np.ndarray:
        if isinstance(self._content, bytes):
            return np.frombuffer(self._content, np.uint8)
        spool, slot = self._content
        return spool.read(slot)
