"""Size limits that are checked before a file is loaded, and errors for files that do not parse."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ptqflow.utils.errors import InputError, brief

MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 1 << 30
# The limit for a whole .npz file, or for one sample of an .npy file, which is read row by row.
MAX_ARRAY_BYTES = 2 << 30
MAX_LABEL_BYTES = 512 << 20
MAX_TEXT_BYTES = 64 << 20
# The limit on distinct keys in a JSON table. Each key adds a cell to every row, and so uses memory.
MAX_JSON_KEYS = 256
MAX_SOUND_SECONDS, MAX_SOUND_VALUES = 600, 250_000_000


def check_bytes(path: Path, size: int, limit: int, cure: str) -> None:
    if size > limit:
        raise InputError(f"{path} needs {size:,} bytes, over the limit of {limit:,}.\n{cure}")


@contextlib.contextmanager
def refusing(cause: str, cure: str, *errors: type[Exception]) -> Iterator[None]:
    """Re-raise any of `errors` as an InputError: `cause`, the original message, and then `cure`."""
    try:
        yield
    except InputError:
        raise
    except errors as error:
        raise InputError(f"{cause}: {brief(error, 120)}.\n{cure}") from error
