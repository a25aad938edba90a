"""Read .npy and .npz files and raw dumps. No pickle is ever loaded."""

import contextlib
import functools
import math
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from ptqflow.data.files.limits import MAX_ARRAY_BYTES, check_bytes
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError, brief
from ptqflow.utils.spool import Slot, Spool

SIGNATURES = {b"\xff\xd8\xff": "a JPEG", b"\x89PNG\r\n": "a PNG", b"\x93NUMPY": "an .npy file"}
# Arrays up to this size are read whole. Larger ones are read in pieces, to bound memory.
PIECE_BYTES = 8 << 20
SPLIT_CURE = "Split it into several files."


def open_arrays(path: Path) -> Any:
    """Return an array, or a dict of them for an .npz file. Large ones are StoredArrays."""
    with _reading(path):
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            sample_bytes = math.prod(content.shape[1:]) * content.itemsize
            check_bytes(path, sample_bytes, MAX_ARRAY_BYTES, SPLIT_CURE)
            return _open_array(path, path.open("rb"))
        with content:
            size = _declared_bytes(content.zip)
            check_bytes(path, size, MAX_ARRAY_BYTES, SPLIT_CURE)
            if size <= PIECE_BYTES:
                return dict(content)
            # zipfile verifies a checksum only at a member's end, which reading rows may not reach.
            if damaged := content.zip.testzip():
                raise ValueError(f"{damaged} in it is damaged")
            members = content.zip.namelist()
        return {name.removesuffix(".npy"): _open_member(path, name) for name in members}


def _open_member(path: Path, name: str) -> "np.ndarray | StoredArray":
    # Each member opens the archive anew, since Python 3.12 mixes up members that share one.
    # The file stays open until the member is closed.
    with zipfile.ZipFile(path) as archive:
        return _open_array(path, archive.open(name))


def _open_array(path: Path, file: IO[bytes]) -> "np.ndarray | StoredArray":
    array = StoredArray(path, file)
    return array if array.ndim and array.nbytes > PIECE_BYTES else np.asarray(array)


class StoredArray:
    """An array in the .npy format, read by rows as they are asked for.

    It does not use mmap, because mapped pages count as the process's memory. A compressed file
    is fast only if its rows are read in ascending order.
    """

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        weakref.finalize(self, file.close)
        self._path, self._file = path, file
        self.shape, self._is_fortran, self.dtype = _read_header(file)
        if self.dtype.hasobject:
            raise ValueError("Python objects")
        self.ndim, self._start = len(self.shape), file.tell()
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        check_bytes(self._path, self.nbytes, MAX_ARRAY_BYTES, SPLIT_CURE)
        values = self._read(0, math.prod(self.shape))
        return values.reshape(self.shape, order="F" if self._is_fortran else "C")

    def __getitem__(self, row: int) -> np.ndarray:
        shape, size = self.shape[1:], math.prod(self.shape[1:])
        if not self._is_fortran:
            return self._read(row * size, size).reshape(shape)
        spool, tiles = self._tiles
        pieces = [
            spool.read(Slot(offset + row * width * self.dtype.itemsize, (width,), dtype))
            for offset, (_, width), dtype in tiles
        ]
        return np.concatenate(pieces).reshape(shape, order="F")

    @functools.cached_property
    def _tiles(self) -> tuple[Spool, list[Slot]]:
        """Fortran order spreads each row over the whole file, so transpose it once, on disk."""
        spool, size = Spool(), math.prod(self.shape)
        step = max(1, PIECE_BYTES // self.dtype.itemsize // len(self)) * len(self)
        pieces = (self._read(start, min(step, size - start)) for start in range(0, size, step))
        return spool, [spool.append(piece.reshape(-1, len(self)).T) for piece in pieces]

    def _read(self, start: int, count: int) -> np.ndarray:
        with _reading(self._path):
            self._file.seek(self._start + start * self.dtype.itemsize)
            content = self._file.read(count * self.dtype.itemsize)
            return np.frombuffer(content, self.dtype, count)


def read_dump(path: Path, port: Port, shape: tuple[int, ...], dtypes: list[str]) -> np.ndarray:
    """Read a headerless sample of this shape, in the one of `dtypes` that fits its length."""
    with _reading(path), path.open("rb") as file:
        size, start = path.stat().st_size, file.read(8)
        looks_like = next(
            (kind for magic, kind in SIGNATURES.items() if start.startswith(magic)), None
        )
        dtype_by_size = {math.prod(shape) * np.dtype(dtype).itemsize: dtype for dtype in dtypes}
        if size in dtype_by_size:
            file.seek(0)
            return np.fromfile(file, dtype_by_size[size]).reshape(shape)
    if looks_like == "an .npy file":
        cure = "It begins like an .npy file: give it that extension."
    elif looks_like:
        cure = f"It begins like {looks_like}: point the data at the images and choose a recipe."
    elif size == math.prod(shape):
        cure = (
            "That is one byte a value: for raw pixels, set normalized to false and choose a recipe."
        )
    else:
        cure = "Write each sample to its own file with array.tofile(), in that shape and type."
    wanted = " or ".join(f"{count:,}" for count in dtype_by_size)
    raise InputError(f"{path} holds {size:,} bytes, but input {port} needs {wanted}.\n{cure}")


def _declared_bytes(archive: zipfile.ZipFile) -> int:
    """Sum the sizes in the arrays' headers, which NumPy allocates whatever the archive says."""
    total = 0
    for member in archive.infolist():
        with archive.open(member) as file:
            shape, _, dtype = _read_header(file)
        total += math.prod(shape) * dtype.itemsize
    return total


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            cause = "it is no plain array, and pickles are never loaded"
        else:
            cause = brief(error, 120)
        raise InputError(
            f"{path} cannot be read: {cause}.\nSave numeric arrays with numpy.save or numpy.savez."
        ) from error
