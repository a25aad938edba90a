"""COCO's mean average precision, for many bootstrap resamples at once.

pycocotools matches detections to objects once. Its accumulation is too slow to repeat for each
resample, so that step is done here.
"""

import contextlib
import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

# These three are COCOeval's defaults.
RECALLS = np.linspace(0, 1, 101)
IOU_STEPS = 10
# For each class and image.
MAX_DETECTIONS = 100
# Resamples that are computed together, which bounds memory.
CHUNK = 64


def average_precisions(
    predicted: Sequence[np.ndarray], truth: Sequence[Any], counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mAP over IoUs 0.5 to 0.95, and at IoU 0.5, for each resample in `counts`."""
    totals, classes = np.zeros((len(counts), IOU_STEPS)), np.zeros(len(counts))
    for matches in _matches(predicted, truth).values():
        objects = [np.count_nonzero(match["gtIgnore"] == 0) for match in matches]
        object_counts = counts[:, [match["image_id"] for match in matches]] @ np.array(
            objects, float
        )
        order = np.argsort(-np.concatenate([m["dtScores"] for m in matches]), kind="stable")
        images = np.array([m["image_id"] for m in matches for _ in m["dtScores"]], int)[order]
        hit, ignored = (
            np.hstack([match[key] for match in matches])[:, order] > 0
            for key in ("dtMatches", "dtIgnore")
        )
        for rows in (slice(start, start + CHUNK) for start in range(0, len(counts), CHUNK)):
            totals[rows] += _class_precisions(
                counts[rows, images], hit & ~ignored, ignored, object_counts[rows]
            )
        classes += object_counts > 0
    means = 100 * totals / np.where(classes, classes, np.nan)[:, None]
    return means.mean(1), means[:, 0]


def _class_precisions(
    counts: np.ndarray, hits: np.ndarray, ignored: np.ndarray, object_counts: np.ndarray
) -> np.ndarray:
    """Compute one class's AP for each resample and IoU threshold.

    The detections are sorted by score. Precision peaks at true positives, so only those are
    visited.
    """
    detected, result = counts.cumsum(1), np.zeros((len(counts), IOU_STEPS))
    for step in range(IOU_STEPS):
        at, ignored_at = np.flatnonzero(hits[step]), np.flatnonzero(ignored[step])
        ignored_before = np.pad(counts[:, ignored_at].cumsum(1), ((0, 0), (1, 0)))[
            :, ignored_at.searchsorted(at)
        ]
        true_positives = counts[:, at].cumsum(1, np.float64)
        precision = true_positives / np.maximum(detected[:, at] - ignored_before, 1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        reached = RECALLS.searchsorted(
            true_positives / np.maximum(object_counts, 1)[:, None], "right"
        )
        result[:, step] = (best_from_here * np.diff(reached, prepend=0)).sum(1) / len(RECALLS)
    return result


def _matches(
    predicted: Sequence[np.ndarray], truth: Sequence[Any]
) -> dict[int, list[dict[str, Any]]]:
    """For each class, return COCOeval's record of each image with such an object or detection."""
    objects = [
        _annotation(image, label, box) | {"iscrowd": crowd}
        for image, rows in enumerate(truth)
        for label, *box, crowd in rows
    ]
    # Most detections are of a class that their image lacks, and can skip the slow matching.
    present = {(o["image_id"], o["category_id"]) for o in objects}
    detections = [
        _annotation(image, label, box) | {"score": score}
        for image, rows in enumerate(predicted)
        for label, *box, score in rows.tolist()
        if (image, label) in present
    ]
    common = {
        "images": [{"id": image} for image in range(len(truth))],
        "categories": [{"id": label} for label in sorted({o["category_id"] for o in objects})],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        sides = COCO(), COCO()
        for side, boxes in zip(sides, (objects, detections), strict=True):
            numbered = [box | {"id": number} for number, box in enumerate(boxes, 1)]
            side.dataset = common | {"annotations": numbered}
            side.createIndex()
        result = COCOeval(*sides, "bbox")
        result.params.areaRng = result.params.areaRng[:1]
        result.evaluate()
    by_class = defaultdict(list)
    for match in filter(None, result.evalImgs):
        by_class[match["category_id"]].append(match)
    for image, rows in enumerate(predicted):
        for label in by_class.keys() & set(rows[:, 0].astype(int).tolist()):
            if (image, label) not in present:
                by_class[label].append(_all_false(image, rows[rows[:, 0] == label, 5]))
    return {
        label: sorted(matches, key=lambda m: m["image_id"]) for label, matches in by_class.items()
    }


def _all_false(image: int, scores: np.ndarray) -> dict[str, Any]:
    """Build COCOeval's record for an image whose detections are all false positives."""
    scores = np.sort(scores)[::-1][:MAX_DETECTIONS]
    none = np.zeros((IOU_STEPS, len(scores)), bool)
    record = {"image_id": image, "dtScores": scores, "gtIgnore": np.zeros(0)}
    return record | {"dtMatches": none, "dtIgnore": none}


def _annotation(image: int, label: float, box: list[float]) -> dict[str, Any]:
    return {"image_id": image, "category_id": int(label), "bbox": box, "area": box[2] * box[3]}
