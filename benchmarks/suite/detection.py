"""COCO mAP for YOLOX and DETR. A box is (cx, cy, w, h), as fractions of the input's size."""

import contextlib
import io
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.special import softmax

from benchmarks.suite.pictures import YOLOX_SIDE
from benchmarks.suite.scores import Outputs, Score

# Turns a model's outputs for one image into classes, boxes and scores.
Decoder = Callable[[Outputs], tuple[np.ndarray, np.ndarray, np.ndarray]]

# DETR predicts COCO's 91 category ids. Dropping these unused ids gives the usual 80 classes.
UNUSED_CATEGORIES = [0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83]


def from_corner(boxes: np.ndarray) -> list[list[float]]:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]]).tolist()


def decode_yolox(outputs: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, sides = outputs[0][0], [YOLOX_SIDE // stride for stride in (8, 16, 32)]
    cells = np.array([(x, y, side) for side in sides for y, x in np.ndindex(side, side)])
    boxes = np.hstack([rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4])]) / cells[:, 2:]
    classes, scores = rows[:, 5:].argmax(1), rows[:, 4] * rows[:, 5:].max(1)
    pixels = from_corner(boxes * YOLOX_SIDE)
    kept = list(cv2.dnn.NMSBoxesBatched(pixels, scores.tolist(), classes.tolist(), 0.01, 0.65))
    return classes[kept], boxes[kept], scores[kept]


def decode_detr(outputs: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    logits, boxes = (output[0] for output in outputs)
    shares = np.delete(softmax(logits, axis=1)[:, :-1], UNUSED_CATEGORIES, axis=1)
    return shares.argmax(1), boxes, shares.max(1)


def annotations(image: int, classes: np.ndarray, boxes: np.ndarray) -> list[dict[str, object]]:
    return [
        {"image_id": image, "category_id": int(label), "bbox": box, "area": box[2] * box[3]}
        for label, box in zip(classes, from_corner(boxes), strict=True)
    ]


def mean_average_precision(runs: list[Outputs], truth: list[np.ndarray], decode: Decoder) -> float:
    detections, objects = [], []
    for image, (outputs, rows) in enumerate(zip(runs, truth, strict=True)):
        classes, boxes, scores = decode(outputs)
        pairs = zip(annotations(image, classes, boxes), scores.tolist(), strict=True)
        detections += [entry | {"score": score} for entry, score in pairs]
        objects += annotations(image, rows[:, 0], rows[:, 1:])
    if not detections:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(truth))],
            "categories": [{"id": label} for label in range(80)],
            "annotations": [e | {"id": n, "iscrowd": 0} for n, e in enumerate(objects, 1)],
        }
        coco.createIndex()
        result = COCOeval(coco, coco.loadRes(detections), "bbox")
        result.evaluate()
        result.accumulate()
        result.summarize()
    return 100 * result.stats[0]


YOLOX_MAP = Score("map", partial(mean_average_precision, decode=decode_yolox), 2)
DETR_MAP = Score("map", partial(mean_average_precision, decode=decode_detr), 2)
