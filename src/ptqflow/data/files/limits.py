"""Sizes past which a file is refused from its header or its length, before it is read."""

from pathlib import Path

from ptqflow.utils.errors import InputError

MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 1 << 30
# An .npy file is read a sample at a time, so there this bounds one sample.
MAX_ARRAY_BYTES = 2 << 30
MAX_LABEL_BYTES = 512 << 20
MAX_TEXT_BYTES = 64 << 20
# Of a JSON Lines file, where each becomes a column.
MAX_KEYS = 256
MAX_SOUND_SECONDS, MAX_SOUND_VALUES = 600, 250_000_000


def check_bytes(path: Path, size: int, most: int, cure: str) -> None:
    if size > most:
        raise InputError(f"{path} needs {size:,} bytes, over the limit of {most:,}.\n{cure}")
