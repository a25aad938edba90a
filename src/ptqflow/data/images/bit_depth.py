"""Images with more than 8 bits per channel, which are kept as floats from 0 to 255."""

import logging
import statistics
from typing import NamedTuple

import numpy as np

from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

# A bit_depth of 32 means float images that run from 0 (black) to 1 (white).
FLOAT_BITS = 32
# Float images may exceed their range by this fraction, since resizing and sharpening overshoot.
OVERSHOOT = 0.25


class Brightest(NamedTuple):
    """The highest pixel value of an image with more than 8 bits, as its file stores it."""

    stored: float
    is_float: bool


def on_byte_scale(values: np.ndarray, bit_depth: int, name: object) -> np.ndarray:
    """Rescale values so that white is 255. Bytes stay as they are, so a data set may mix depths."""
    if values.dtype == np.uint8:
        return values
    is_float = values.dtype.kind == "f"
    if is_float and bit_depth == FLOAT_BITS:
        return np.asarray(values, np.float32) * np.float32(255)
    white = 2**bit_depth - 1
    if (peak := float(values.max(initial=0))) > white * (1 + OVERSHOOT * is_float):
        cure = f"Set the recipe's bit_depth to the one that the files use, such as {_bits(peak)}."
        raise InputError(f"{name} holds {peak:,g}, and {bit_depth} bits end at {white:,}.\n{cure}")
    return np.asarray(values, np.float32) * byte_step(bit_depth)


def byte_step(bit_depth: int) -> np.float32:
    return np.float32(255 / (2**bit_depth - 1))


def floats_as_bytes(values: np.ndarray, name: object) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    if not (values.dtype.kind == "f" and -OVERSHOOT <= low <= high <= 1 + OVERSHOOT):
        held = f"{name} holds {values.dtype} from {low:,g} to {high:,g}"
        cure = "Set the recipe's bit_depth: 8 for 255, 12 for 4,095, or 32 for 1."
        raise InputError(f"{held}, and nothing says what is white.\n{cure}")
    return np.asarray(np.rint(values.clip(0, 1) * 255), np.uint8)


def check_depth(images: list[Brightest], bit_depth: int | None, takes_bytes: bool) -> None:
    """Check the recipe's bit depth against the images with more than 8 bits.

    Without a `bit_depth`, only the top 8 bits were kept. The images are refused if that left them
    dark, as it does to 12-bit data in a 16-bit file.
    """
    if not images:
        return
    peak, floats = max(p.stored for p in images), all(p.is_float for p in images)
    if bit_depth is None:
        # Use the median, since a single hot pixel would set the maximum.
        peaks = (p.stored * 255 if p.is_float else p.stored / 256 for p in images)
        levels = int(statistics.median_low(peaks)) + 1
        needed = FLOAT_BITS if floats else _bits(peak)
        cure = "Set the recipe's bit_depth to the bits that the files use, with a divisor as for "
        cure += f"bytes. The values reach {peak:g}, so {needed} would hold them."
        cause = f"{len(images)} images have more than 8 bits"
        if not takes_bytes:
            raise InputError(f"{cause}, and the model or its recipe is not one for bytes.\n{cure}")
        if levels <= 128:
            raise InputError(f"{cause}, and as bytes a typical one has {levels} levels.\n{cure}")
        log.info("%s, and are cut to bytes. To keep all, set the recipe's bit_depth.", cause)
    elif floats and bit_depth != FLOAT_BITS and 0 < peak <= 1 + OVERSHOOT:
        cure = f"For floats from 0 to 1, set the recipe's bit_depth to {FLOAT_BITS}."
        raise InputError(f"The images end at {peak:g}, which is black at {bit_depth} bits.\n{cure}")


def _bits(peak: float) -> int:
    return max(8, int(min(peak, 2**FLOAT_BITS - 1)).bit_length())
