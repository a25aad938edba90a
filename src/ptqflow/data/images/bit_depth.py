"""Pictures of more than 8 bits. They go on as fractions on the scale of bytes, 0 to 255."""

import logging
import statistics
from typing import NamedTuple

import numpy as np

from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

# At this depth, floats have their white at 1.
FLOAT_BITS = 32
# Resizing and sharpening in floats overshoot black and white, by less than this share.
OVERSHOOT = 0.25


class Brightest(NamedTuple):
    """A deep picture's highest value in its file."""

    stored: float
    is_float: bool


def on_byte_scale(values: np.ndarray, bit_depth: int, name: object) -> np.ndarray:
    """Bytes stay as they are, so that a data set may hold both kinds."""
    if values.dtype == np.uint8:
        return values
    is_float = values.dtype.kind == "f"
    if is_float and bit_depth == FLOAT_BITS:
        return np.asarray(values, np.float32) * np.float32(255)
    white = 2**bit_depth - 1
    if (peak := float(values.max(initial=0))) > white * (1 + OVERSHOOT * is_float):
        raise InputError(
            f"{name} holds {peak:,g}, and {bit_depth} bits end at {white:,}.\n"
            f"Set the recipe's bit_depth to the one that the files use, such as {_bits(peak)}."
        )
    return np.asarray(values, np.float32) * byte_step(bit_depth)


def byte_step(bit_depth: int) -> np.float32:
    """What one level is worth from 0 to 255."""
    return np.float32(255 / (2**bit_depth - 1))


def floats_as_bytes(values: np.ndarray, name: object) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    if not (values.dtype.kind == "f" and -OVERSHOOT <= low <= high <= 1 + OVERSHOOT):
        raise InputError(
            f"{name} holds {values.dtype} from {low:,g} to {high:,g}, and nothing says what is "
            "white.\nSet the recipe's bit_depth: 8 for 255, 12 for 4,095, or 32 for 1."
        )
    return np.asarray(np.rint(values.clip(0, 1) * 255), np.uint8)


def check_depth(pictures: list[Brightest], bit_depth: int | None, takes_bytes: bool) -> None:
    """With no `bit_depth` the pictures were cut to bytes, which is right only if they fill them."""
    if not pictures:
        return
    peak, floats = max(p.stored for p in pictures), all(p.is_float for p in pictures)
    if bit_depth is None:
        # Not the highest of all, which one hot pixel would set.
        peaks = (p.stored * 255 if p.is_float else p.stored / 256 for p in pictures)
        levels = int(statistics.median_low(peaks)) + 1
        cure = (
            "Set the recipe's bit_depth to the bits that the files use, with a divisor as for "
            f"bytes. The values reach {peak:g}, so {FLOAT_BITS if floats else _bits(peak)} would "
            "hold them."
        )
        said = f"{len(pictures)} pictures have more than 8 bits"
        if not takes_bytes:
            raise InputError(f"{said}, and the model or its recipe is not one for bytes.\n{cure}")
        if levels <= 128:
            raise InputError(f"{said}, and as bytes a typical one has {levels} levels.\n{cure}")
        log.info("%s, and are cut to bytes. To keep all, set the recipe's bit_depth.", said)
    elif floats and bit_depth != FLOAT_BITS and 0 < peak <= 1 + OVERSHOOT:
        raise InputError(
            f"The pictures' values end at {peak:g}, which is black at {bit_depth} bits.\n"
            f"For floats from 0 to 1, set the recipe's bit_depth to {FLOAT_BITS}."
        )


def _bits(peak: float) -> int:
    return max(8, int(min(peak, 2**FLOAT_BITS - 1)).bit_length())
