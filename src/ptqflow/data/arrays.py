"""Read .npy and .npz files and raw dumps. No pickle is ever loaded."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ptqflow.base.errors import InputError, brief
from ptqflow.data.limits import MOST_ARRAY_BYTES, check_bytes
from ptqflow.graph.signature import Port

ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
DUMP_SUFFIXES = frozenset({".bin", ".rgb", ".bgr", ".raw"})
SIGNATURES = {b"\xff\xd8\xff": "a JPEG", b"\x89PNG\r\n": "a PNG", b"\x93NUMPY": "an .npy file"}
SPLIT = "Split it into several files."


def open_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """An .npy file is mapped, and an .npz file read whole."""
    with _reading(path):
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            check_bytes(
                path, content.nbytes // max((*content.shape[:1], 1)), MOST_ARRAY_BYTES, SPLIT
            )
            return content
        with content:
            check_bytes(path, _declared_bytes(content.zip), MOST_ARRAY_BYTES, SPLIT)
            return dict(content)


def read_dump(path: Path, port: Port, shape: tuple[int, ...], dtypes: list[str]) -> np.ndarray:
    """A headerless sample of this shape, in the first of `dtypes` that the file's length fits."""
    with _reading(path), path.open("rb") as file:
        size, start = path.stat().st_size, file.read(8)
        looks_like = next(
            (kind for magic, kind in SIGNATURES.items() if start.startswith(magic)), None
        )
        needs = {math.prod(shape) * np.dtype(dtype).itemsize: dtype for dtype in dtypes}
        if size in needs:
            file.seek(0)
            return np.fromfile(file, needs[size]).reshape(shape)
    if looks_like == "an .npy file":
        cure = "It begins like an .npy file: give it that extension."
    elif looks_like:
        cure = f"It begins like {looks_like}: point the data at the pictures and choose a recipe."
    elif size == math.prod(shape):
        cure = (
            "That is one byte a value: for raw pixels, set normalized to false and choose a recipe."
        )
    else:
        cure = "Write each sample to its own file with array.tofile(), in that shape and type."
    wanted = " or ".join(f"{count:,}" for count in needs)
    raise InputError(f"{path} holds {size:,} bytes, but input {port} needs {wanted}.\n{cure}")


def _declared_bytes(archive: zipfile.ZipFile) -> int:
    """By the arrays' own headers, which is what numpy allocates."""
    total = 0
    for member in archive.infolist():
        with archive.open(member) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            header = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = header(file)
        total += math.prod(shape) * dtype.itemsize
    return total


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
