"""From a detector's raw output to boxes.

| Decoder | Output | Row |
| yolox | rows x (5 + classes) | cell offsets, log sizes, objectness, scores |
| yolov5 | rows x (5 + classes) | centre and size in pixels, objectness, scores |
| yolov8 | (4 + classes) x rows | centre and size in pixels, scores |
"""

import cv2
import numpy as np

from ptqflow.base.errors import InputError
from ptqflow.graph.signature import describe

LEAST_SCORE = 0.01
OVERLAP = 0.65
MOST_BOXES = 300
STRIDES = (8, 16, 32, 64)


def decode(decoder: str, raw: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Rows of class, left, top, width, height and score, for one picture of this input size."""
    rows = raw.T if decoder == "yolov8" else raw
    if rows.ndim != 2 or not len(rows) > rows.shape[1] > (4 if decoder == "yolov8" else 5):
        raise InputError(
            f"The {decoder} decoder cannot read an output of {describe(raw.shape, raw.dtype)}.\n"
            "yolox and yolov5 take boxes x (5 + classes), and yolov8 takes (4 + classes) x boxes."
        )
    rows = rows.astype(np.float32)
    centres, sides = rows[:, :2], rows[:, 2:4]
    scores = rows[:, 4:] if decoder == "yolov8" else rows[:, 5:] * rows[:, 4:5]
    if decoder == "yolox":
        cells = _cells(size, len(rows))
        centres, sides = (
            (centres + cells[:, :2]) * cells[:, 2:],
            np.exp(np.minimum(sides, 16)) * cells[:, 2:],
        )
    found = np.column_stack([scores.argmax(1), centres - sides / 2, sides, scores.max(1)])
    found = found[found[:, 5] > LEAST_SCORE]
    if not len(found):
        return found
    kept = cv2.dnn.NMSBoxesBatched(
        found[:, 1:5].tolist(),
        found[:, 5].tolist(),
        found[:, 0].astype(int).tolist(),
        LEAST_SCORE,
        OVERLAP,
    )
    return np.asarray(found[list(kept)[:MOST_BOXES]])


def _cells(size: tuple[int, int], count: int) -> np.ndarray:
    """Column, row and stride of each of YOLOX's predictions."""
    levels = []
    for stride in STRIDES:
        y, x = np.indices([-(-side // stride) for side in size]).reshape(2, -1)
        levels.append(np.column_stack([x, y, np.full(len(x), stride)]))
        if sum(map(len, levels)) == count:
            return np.concatenate(levels)
    raise InputError(
        f"{count} predictions do not fit YOLOX's grids on a {size[0]}x{size[1]} input.\n"
        "If the model decodes its own boxes, set the recipe's decoder to yolov5."
    )
