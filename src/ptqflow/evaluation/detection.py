"""COCO's mean average precision, by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ptqflow.base.errors import InputError
from ptqflow.data.samples import Arrays, Batch
from ptqflow.evaluation.decoders import decode
from ptqflow.evaluation.task import paired


@dataclass(frozen=True)
class Detection:
    decoder: str
    channels_first: bool = True
    expected_classes: int | None = None
    metric: str = "map"

    def predict(self, outputs: Arrays, batch: Batch) -> list[Any]:
        if batch.labels[0] is None:
            return []
        shape = next(iter(batch.feed.values())).shape
        height, width = shape[-2:] if self.channels_first else shape[-3:-1]
        raw = next(iter(outputs.values()))
        classes = raw.shape[-2] - 4 if self.decoder == "yolov8" else raw.shape[-1] - 5
        if self.expected_classes not in (None, classes):
            raise InputError(
                f"The labels assume {self.expected_classes} classes, but as {self.decoder} the "
                f"model scores {classes}.\nSet data.classes to a file of all the model's classes, "
                "in its order and with no title, and check the decoder."
            )
        return [
            decode(self.decoder, rows, (height, width)) for rows in (raw if raw.ndim > 2 else [raw])
        ]

    def compare(
        self, wanted: Sequence[Any], got: Sequence[Any], labels: Sequence[Any], names: Sequence[str]
    ) -> dict[str, float]:
        if not wanted or not any(labels):
            return {}
        before, after = (average_precisions(side, labels) for side in (wanted, got))
        return paired("map", before[0], after[0]) | paired("map50", before[1], after[1])


def average_precisions(found: Sequence[np.ndarray], truth: Sequence[Any]) -> tuple[float, float]:
    """In points: over IoU thresholds from 0.5 to 0.95, and at 0.5."""
    objects = [
        {
            "image_id": image,
            "category_id": int(label),
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": crowd,
        }
        for image, rows in enumerate(truth)
        for label, *box, crowd in rows
    ]
    detections = [
        {"image_id": image, "category_id": int(label), "bbox": box, "score": score}
        for image, rows in enumerate(found)
        for label, *box, score in rows.tolist()
    ]
    if not detections:
        return 0.0, 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(truth))],
            "categories": [{"id": label} for label in sorted({o["category_id"] for o in objects})],
            "annotations": [entry | {"id": number} for number, entry in enumerate(objects, 1)],
        }
        coco.createIndex()
        result = COCOeval(coco, coco.loadRes(detections), "bbox")
        result.evaluate()
        result.accumulate()
        result.summarize()
    return 100 * float(result.stats[0]), 100 * float(result.stats[1])
