"""COCO's mean average precision. pycocotools matches the boxes once, for all resamples."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

RECALLS = np.linspace(0, 1, 101)
IOU_STEPS = 10
# Of one class in one picture, as in COCOeval.
MAX_DETECTIONS = 100
# Rows of counts that are worked on together.
CHUNK = 64


def average_precisions(
    found: Sequence[np.ndarray], truth: Sequence[Any], counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """In points, for each row of picture counts: over IoUs from 0.5 to 0.95, and at 0.5."""
    totals, classes = np.zeros((len(counts), IOU_STEPS)), np.zeros(len(counts))
    for matches in _matches(found, truth).values():
        objects = [np.count_nonzero(match["gtIgnore"] == 0) for match in matches]
        wanted = counts[:, [match["image_id"] for match in matches]] @ np.array(objects, float)
        order = np.argsort(-np.concatenate([m["dtScores"] for m in matches]), kind="stable")
        pictures = np.array([m["image_id"] for m in matches for _ in m["dtScores"]], int)[order]
        hit, ignored = (
            np.hstack([match[key] for match in matches])[:, order] > 0
            for key in ("dtMatches", "dtIgnore")
        )
        for rows in (slice(start, start + CHUNK) for start in range(0, len(counts), CHUNK)):
            totals[rows] += _of_class(counts[rows, pictures], hit & ~ignored, ignored, wanted[rows])
        classes += wanted > 0
    means = 100 * totals / np.where(classes, classes, np.nan)[:, None]
    return means.mean(1), means[:, 0]


def _of_class(
    counts: np.ndarray, hits: np.ndarray, ignored: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Detections are in order of their scores. Precision peaks at hits, so only those count."""
    tried, result = counts.cumsum(1), np.zeros((len(counts), IOU_STEPS))
    for step in range(IOU_STEPS):
        at, void = np.flatnonzero(hits[step]), np.flatnonzero(ignored[step])
        spared = np.pad(counts[:, void].cumsum(1), ((0, 0), (1, 0)))[:, void.searchsorted(at)]
        right = counts[:, at].cumsum(1, np.float64)
        precision = right / np.maximum(tried[:, at] - spared, 1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        reached = RECALLS.searchsorted(right / np.maximum(wanted, 1)[:, None], "right")
        result[:, step] = (best_from_here * np.diff(reached, prepend=0)).sum(1) / len(RECALLS)
    return result


def _matches(found: Sequence[np.ndarray], truth: Sequence[Any]) -> dict[int, list[dict[str, Any]]]:
    """By class: COCOeval's record for each picture that has or finds one."""
    objects = [
        _annotation(image, label, box) | {"iscrowd": crowd}
        for image, rows in enumerate(truth)
        for label, *box, crowd in rows
    ]
    # Most boxes are of a class that their picture lacks. They need no matching, which is slow.
    present = {(o["image_id"], o["category_id"]) for o in objects}
    detections = [
        _annotation(image, label, box) | {"score": score}
        for image, rows in enumerate(found)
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
    for image, rows in enumerate(found):
        for label in by_class.keys() & set(rows[:, 0].astype(int).tolist()):
            if (image, label) not in present:
                by_class[label].append(_all_false(image, rows[rows[:, 0] == label, 5]))
    return {label: sorted(own, key=lambda m: m["image_id"]) for label, own in by_class.items()}


def _all_false(image: int, scores: np.ndarray) -> dict[str, Any]:
    scores = np.sort(scores)[::-1][:MAX_DETECTIONS]
    none = np.zeros((IOU_STEPS, len(scores)), bool)
    record = {"image_id": image, "dtScores": scores, "gtIgnore": np.zeros(0)}
    return record | {"dtMatches": none, "dtIgnore": none}


def _annotation(image: int, label: float, box: list[float]) -> dict[str, Any]:
    return {"image_id": image, "category_id": int(label), "bbox": box, "area": box[2] * box[3]}
