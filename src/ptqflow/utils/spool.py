"""Arrays kept on disk, so that memory does not grow with their number."""

import contextlib
import itertools
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ptqflow.utils.errors import InputError

_OPENED: weakref.WeakKeyDictionary[IO[bytes], Path] = weakref.WeakKeyDictionary()


class Slot(NamedTuple):
    """The position, shape and type of one array in a spool."""

    offset: int
    shape: tuple[int, ...]
    dtype: str


class Spool:
    """An append-only file of raw arrays that threads can share. Without a path it is temporary."""

    def __init__(self, path: Path | None = None, mode: str = "rb") -> None:
        self._file: IO[bytes] = path.open(mode) if path else tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self._file)
        if path:
            _OPENED[self._file] = path.absolute()

    def append(self, array: np.ndarray) -> Slot:
        return self.extend([array])[0]

    def extend(self, arrays: Sequence[np.ndarray]) -> list[Slot]:
        contents = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        with self._lock:
            start = self._file.seek(0, os.SEEK_END)
            self._file.writelines(content.data for content in contents)
            self._file.flush()
        offsets = itertools.accumulate((content.size for content in contents), initial=start)
        return [Slot(at, a.shape, a.dtype.str) for a, at in zip(arrays, offsets, strict=False)]

    def read(self, slot: Slot) -> np.ndarray:
        """Copy an array into memory. Unlike `map`, this keeps no part of the file mapped."""
        array = np.empty(slot.shape, slot.dtype)
        with self._lock:
            self._file.seek(slot.offset)
            count = self._file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        if count != array.nbytes:
            raise InputError(f"{self._file.name} is cut short.\nRun the stage that wrote it again.")
        return array

    def map(self, slot: Slot) -> np.ndarray:
        """Memory-map a large array, of which the caller may read only a part."""
        with self._lock:
            return np.asarray(np.memmap(self._file, slot.dtype, "r", slot.offset, slot.shape))


def close_spools(folder: Path) -> None:
    """Close every spool whose file is in `folder`, even if it is still referenced."""
    for file, path in list(_OPENED.items()):
        if path.is_relative_to(folder.absolute()):
            _close(file)


def _close(file: IO[bytes]) -> None:
    """Close the file, and ignore errors: they repeat a failed write that `extend` has reported."""
    with contextlib.suppress(OSError):
        file.close()
