"""Decode image files."""

import contextlib
import io
import warnings
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from ptqflow.data.files.limits import MAX_IMAGE_BYTES, MAX_PIXELS, check_bytes
from ptqflow.data.images.bit_depth import Brightest, floats_as_bytes, on_byte_scale
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_image(path: PathLike) -> np.ndarray:
    """Read an image of any format and colour mode as upright RGB bytes, height x width x 3."""
    return decode_image(Path(path), None)[0]


def decode_image(
    file: Path, bit_depth: int | None, background: str | None = None
) -> tuple[np.ndarray, Brightest | None]:
    """Read an image as RGB. With a `bit_depth`, more than 8 bits are kept, as floats."""
    try:
        check_bytes(file, file.stat().st_size, MAX_IMAGE_BYTES, "Scale the image down.")
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.\nCheck the path.") from error
    _check_pixels(file, content)
    # OpenCV reads a grey or transparent float TIFF only with IMREAD_UNCHANGED.
    is_tiff = content.startswith(TIFF_SIGNATURES)
    flags = cv2.IMREAD_UNCHANGED if is_tiff else cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    stored = _decode(file, content, flags)
    if stored.itemsize == 1:
        if background and (opaque := _composited(content, background)) is not None:
            return opaque, None
        return _decode(file, content, cv2.IMREAD_COLOR) if is_tiff else stored, None
    if bit_depth:
        pixels = on_byte_scale(stored, bit_depth, file)
    elif stored.dtype == np.uint16:
        pixels = _decode(file, content, cv2.IMREAD_COLOR)
    else:
        pixels = floats_as_bytes(stored, file)
    return pixels, Brightest(float(stored.max()), stored.dtype.kind == "f")


def _decode(file: Path, content: bytes, flags: int) -> np.ndarray:
    # Use imdecode, since cv2.imread accepts a truncated JPEG and fails on some Windows file names.
    pixels = None
    with contextlib.suppress(cv2.error):
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags) if content else None
    if pixels is None:
        cause = "is cut short, damaged or in a format that OpenCV lacks" if content else "is empty"
        raise InputError(f"{file} {cause}.\nReplace it with a whole JPEG or PNG, or remove it.")
    if pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    # cvtColor supports few other dtypes, so reorder the channels by hand.
    pixels = np.atleast_3d(pixels)
    return pixels.take([2, 1, 0] if pixels.shape[2] >= 3 else [0, 0, 0], axis=2)


def _composited(content: bytes, background: str) -> np.ndarray | None:
    with contextlib.suppress(OSError, ValueError), Image.open(io.BytesIO(content)) as image:
        if image.has_transparency_data:
            upright = ImageOps.exif_transpose(image).convert("RGBA")
            ground = Image.new("RGBA", upright.size, background)
            return np.asarray(Image.alpha_composite(ground, upright).convert("RGB"))
    return None


def _check_pixels(path: Path, content: bytes) -> None:
    """Refuse a huge image before decoding it. Unlike OpenCV, Pillow can read just the header."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content)) as header:
            too_large = header.width * header.height > MAX_PIXELS
    except Image.DecompressionBombError:
        too_large = True
    except (OSError, ValueError):
        return  # OpenCV may read a format that Pillow does not.
    if too_large:
        raise InputError(f"{path} has over {MAX_PIXELS:,} pixels.\nScale the image down.")
