"""Resize images: with Pillow for antialiasing, as torchvision does, and otherwise with OpenCV."""

import cv2
import numpy as np
from PIL import Image

OPENCV = {
    "nearest": cv2.INTER_NEAREST_EXACT,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
}


def resize(
    pixels: np.ndarray, height: int, width: int, interpolation: str, antialias: bool
) -> np.ndarray:
    if pixels.shape[:2] == (height, width):
        return pixels
    if not antialias or interpolation == "area":
        return cv2.resize(pixels, (width, height), interpolation=OPENCV[interpolation])

    def scaled(part: np.ndarray) -> np.ndarray:
        kernel = Image.Resampling[interpolation.upper()]
        return np.asarray(Image.fromarray(part).resize((width, height), kernel))

    if pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):
        return scaled(pixels)
    # Pillow supports floats only in single-channel images.
    return np.dstack([scaled(plane) for plane in np.moveaxis(np.atleast_3d(pixels), 2, 0)])
