"""Read .npy and .npz files, and raw dumps: files of values with no header. Pickles are refused."""

import contextlib
import functools
import math
import weakref
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.lib.format as npy

from ptqflow.data.files.limits import MAX_ARRAY_BYTES, check_bytes, refusing
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError
from ptqflow.utils.spool import Slot, Spool

# The magic bytes of formats that a user may pass as a raw dump, and the advice for each format.
NOT_DUMPS = {
    b"\xff\xd8\xff": "It begins like a JPEG: point the data at the images and choose a recipe.",
    b"\x89PNG\r\n": "It begins like a PNG: point the data at the images and choose a recipe.",
    b"\x93NUMPY": "It begins like an .npy file: give it that extension.",
}
# Arrays up to this size are read whole. Larger ones are read in pieces, to bound memory.
PIECE_BYTES = 8 << 20
CURE = "Split it into several files."


def open_arrays(path: Path) -> Any:
    """Return an array, or a dict of them for an .npz file. Large ones are StoredArrays."""
    with _reading(path), path.open("rb") as file:
        # Check the magic bytes here, since NumPy's error would advise the unsafe allow_pickle=True.
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError("it is neither an .npy nor an .npz file")
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            sample_bytes = math.prod(content.shape[1:]) * content.itemsize
            check_bytes(path, sample_bytes, MAX_ARRAY_BYTES, CURE)
            return StoredArray(path, path.open("rb")).read_if_small()
        with content:
            # NumPy allocates what the .npy headers declare, so check those sizes and not the zip's.
            members = content.zip.namelist()
            size = sum(StoredArray(path, content.zip.open(name)).nbytes for name in members)
            check_bytes(path, size, MAX_ARRAY_BYTES, CURE)
            if size <= PIECE_BYTES:
                return dict(content)
            # Verify the checksums now: zipfile does so only when a member is read to its end.
            if damaged := content.zip.testzip():
                raise ValueError(f"{damaged} in it is damaged")
        arrays = {}
        for name in members:
            # Open the archive once per member: Python 3.12 mixes up reads that share a ZipFile.
            with zipfile.ZipFile(path) as archive:
                member = StoredArray(path, archive.open(name))
            arrays[name.removesuffix(".npy")] = member.read_if_small()
        return arrays


class StoredArray:
    """An array in the .npy format, read by rows as they are asked for.

    It does not use mmap, because mapped pages count as the process's memory. A compressed file
    is fast only if its rows are read in ascending order.
    """

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        weakref.finalize(self, file.close)
        self._path, self._file = path, file
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)
        if self.dtype.hasobject:
            raise ValueError("it holds Python objects")
        self.ndim, self._start = len(self.shape), file.tell()
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def read_if_small(self) -> "np.ndarray | StoredArray":
        return self if self.ndim and self.nbytes > PIECE_BYTES else np.asarray(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        check_bytes(self._path, self.nbytes, MAX_ARRAY_BYTES, CURE)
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
    """Read one headerless sample. The file's size decides which of `dtypes` it holds."""
    dtype_by_size = {math.prod(shape) * np.dtype(dtype).itemsize: dtype for dtype in dtypes}
    with _reading(path), path.open("rb") as file:
        if (size := path.stat().st_size) in dtype_by_size:
            return np.fromfile(file, dtype_by_size[size]).reshape(shape)
        start = file.read(8)
    cure = "Write each sample to its own file with array.tofile(), in that shape and type."
    if size == math.prod(shape):
        cure = "That is a byte a value: for raw pixels, set normalized to false and name a recipe."
    cure = next((advice for magic, advice in NOT_DUMPS.items() if start.startswith(magic)), cure)
    wanted = " or ".join(f"{count:,}" for count in dtype_by_size)
    raise InputError(f"{path} holds {size:,} bytes, but input {port} needs {wanted}.\n{cure}")


def _reading(path: Path) -> contextlib.AbstractContextManager[None]:
    errors = OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error
    cure = "Save numeric arrays with numpy.save or numpy.savez: pickles are never loaded."
    return refusing(f"{path} cannot be read", cure, *errors)
