"""A label that is too large for a list in memory, such as a mask."""

import dataclasses
import hashlib
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptqflow.utils.spool import Slot, Spool

# Top, left, bottom and right, as shares of the model's input.
Window = tuple[float, ...]
WHOLE = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class ArrayLabel:
    """Compressed, and on disk once its samples are stored. `numpy.asarray` reads it."""

    shape: tuple[int, ...]
    dtype: str
    digest: str
    # Where in the model's input it lies: a letterbox has bars around it.
    window: Window
    _content: bytes | tuple[Spool, Slot]

    @classmethod
    def of(cls, array: np.ndarray, window: Window = WHOLE) -> "ArrayLabel":
        plain = array.tobytes()
        digest = hashlib.sha256(plain).hexdigest()[:16]
        return cls(array.shape, array.dtype.str, digest, window, zlib.compress(plain, 1))

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        plain = bytearray(zlib.decompress(self._packed().data))
        return np.frombuffer(plain, self.dtype).reshape(self.shape)

    def moved_to(self, spool: Spool) -> "ArrayLabel":
        return dataclasses.replace(self, _content=(spool, spool.append(self._packed())))

    def to_json(self) -> dict[str, Any]:
        assert isinstance(self._content, tuple)
        slot = self._content[1]
        return {
            "shape": self.shape,
            "dtype": self.dtype,
            "digest": self.digest,
            "window": self.window,
            "bytes": [slot.offset, *slot.shape],
        }

    @classmethod
    def from_json(cls, content: dict[str, Any], spool: Spool) -> "ArrayLabel":
        offset, length = content["bytes"]
        shape, window = tuple(content["shape"]), tuple(content["window"])
        place = spool, Slot(offset, (length,), "|u1")
        return cls(shape, content["dtype"], content["digest"], window, place)

    def _packed(self) -> np.ndarray:
        if isinstance(self._content, bytes):
            return np.frombuffer(self._content, np.uint8)
        spool, slot = self._content
        return spool.read(slot)
