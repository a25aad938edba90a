"""Per-pixel outputs, and their alignment with a per-pixel label."""

import cv2
import numpy as np

from ptqflow.data.facts import DataFacts
from ptqflow.data.labels.array_label import WHOLE, Window
from ptqflow.data.samples import Arrays
from ptqflow.tasks.task import wrong_outputs


def pixel_map(outputs: Arrays, facts: DataFacts) -> np.ndarray:
    """Return a sample's first per-pixel output, as channels x height x width."""
    for array in outputs.values():
        if array.ndim in (3, 4) or (array.ndim == 2 and min(array.shape) > 1):
            return channels_first(array[0] if array.ndim == 4 else array, facts)
    raise wrong_outputs(facts.task, "a value for each pixel", outputs)


def channels_first(array: np.ndarray, facts: DataFacts) -> np.ndarray:
    """Move the channels first. They are the shorter end axis, or where the input has them."""
    if array.ndim == 2:
        return array[None]
    is_last = array.shape[2] < array.shape[0]
    # With more than 4 at both ends, the sizes do not show which axis holds the channels.
    if facts.recipe and min(array.shape[0], array.shape[2]) > 4:
        is_last = facts.recipe.layout == "nhwc"
    return np.moveaxis(array, 2, 0) if is_last else array


def on_label(plane: np.ndarray, size: tuple[int, ...], window: Window = WHOLE) -> np.ndarray:
    """Resize one output channel to a label's size, cutting off any letterbox padding."""
    start, stop = np.array(window[:2]), np.array(window[2:])
    whole = np.maximum(np.rint(size / (stop - start)), size).astype(int)
    top, left = np.minimum(np.rint(start * whole), whole - size).astype(int)
    interpolation = cv2.INTER_LINEAR if plane.dtype.kind == "f" else cv2.INTER_NEAREST_EXACT
    scaled = cv2.resize(plane.astype(np.float32), whole[::-1].tolist(), interpolation=interpolation)
    return scaled[top : top + size[0], left : left + size[1]]
