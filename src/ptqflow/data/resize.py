"""Resizing that matches the antialiased downscaling of Pillow and torchvision.

OpenCV's bilinear and bicubic modes read the same few pixels however far they shrink. So a picture
is first filtered with the interpolation's own kernel, stretched by the ratio.
"""

import math

import cv2
import numpy as np

FLAGS = {
    "nearest": cv2.INTER_NEAREST_EXACT,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
}
# Larger ratios are brought down to this one by averaging, which keeps the filter short.
LARGEST_RATIO = 4


def resize(
    pixels: np.ndarray, height: int, width: int, interpolation: str, antialias: bool
) -> np.ndarray:
    if pixels.shape[:2] == (height, width):
        return pixels
    shrinks = pixels.shape[0] > height or pixels.shape[1] > width
    if not (antialias and shrinks) or interpolation in ("nearest", "area"):
        return cv2.resize(pixels, (width, height), interpolation=FLAGS[interpolation])
    nearer = (
        min(pixels.shape[1], width * LARGEST_RATIO),
        min(pixels.shape[0], height * LARGEST_RATIO),
    )
    reduced = cv2.resize(pixels, nearer, interpolation=cv2.INTER_AREA)
    across, down = (
        _kernel(interpolation, have / want)
        for have, want in zip(nearer, (width, height), strict=True)
    )
    filtered = cv2.sepFilter2D(reduced, cv2.CV_32F, across, down, borderType=cv2.BORDER_REFLECT)
    # The filter has done the blurring, so sampling it must add none.
    sampled = cv2.resize(filtered, (width, height), interpolation=cv2.INTER_CUBIC)
    return (
        np.asarray(np.rint(sampled).clip(0, 255), np.uint8) if pixels.dtype == np.uint8 else sampled
    )


def _kernel(interpolation: str, ratio: float) -> np.ndarray:
    ratio = max(ratio, 1)
    support = {"bilinear": 1, "bicubic": 2, "lanczos": 3}[interpolation]
    reach = math.ceil(support * ratio)
    x = np.abs(np.arange(-reach, reach + 1)) / ratio
    if interpolation == "bilinear":
        weights = 1 - x
    elif interpolation == "bicubic":
        weights = np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    else:
        weights = np.sinc(x) * np.sinc(x / support)
    weights = np.where(x < support, weights, 0)
    return np.asarray(weights / weights.sum(), np.float32)
