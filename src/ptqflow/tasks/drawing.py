"""Thumbnails for the report."""

import cv2
import numpy as np

# A thumbnail's longest side in pixels. It is small because the report embeds its images.
THUMBNAIL_SIDE = 224


def thumbnail(image: np.ndarray, interpolation: int = cv2.INTER_AREA) -> np.ndarray:
    scale = min(THUMBNAIL_SIDE / max(image.shape[:2]), 1)
    size = [max(round(side * scale), 1) for side in image.shape[1::-1]]
    return cv2.resize(np.ascontiguousarray(image), size, interpolation=interpolation)


def as_jpeg(rgb: np.ndarray) -> bytes:
    _, content = cv2.imencode(".jpg", np.atleast_3d(rgb)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])
    return content.tobytes()
