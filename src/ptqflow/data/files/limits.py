"""Size limits, which bound the memory that one file can take. They are checked before reading."""

from pathlib import Path

from ptqflow.utils.errors import InputError

MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 1 << 30
# This limits a whole .npz file. An .npy file is read a sample at a time, so it limits one sample.
MAX_ARRAY_BYTES = 2 << 30
MAX_LABEL_BYTES = 512 << 20
MAX_TEXT_BYTES = 64 << 20
# Each key becomes a column, which takes a cell in every row.
MAX_JSON_KEYS = 256
MAX_SOUND_SECONDS, MAX_SOUND_VALUES = 600, 250_000_000


def check_bytes(path: Path, size: int, limit: int, cure: str) -> None:
    if size > limit:
        raise InputError(f"{path} needs {size:,} bytes, over the limit of {limit:,}.\n{cure}")
