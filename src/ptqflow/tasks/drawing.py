"""Boxes, masks and small pictures for the report."""

import colorsys

import cv2
import numpy as np

THUMBNAIL_SIDE = 224
GOLDEN_RATIO = 0.618034


def thumbnail(picture: np.ndarray, interpolation: int = cv2.INTER_AREA) -> np.ndarray:
    scale = min(THUMBNAIL_SIDE / max(picture.shape[:2]), 1)
    size = [max(round(side * scale), 1) for side in picture.shape[1::-1]]
    return cv2.resize(np.ascontiguousarray(picture), size, interpolation=interpolation)


def as_jpeg(rgb: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", np.atleast_3d(rgb)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[
        1
    ].tobytes()


def from_jpeg(content: bytes) -> np.ndarray:
    return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB))


def class_colour(index: int) -> tuple[int, ...]:
    """Neighbouring classes get hues far apart."""
    rgb = colorsys.hsv_to_rgb((0.55 + index * GOLDEN_RATIO) % 1, 0.85, 1)
    return tuple(round(255 * value) for value in rgb)
