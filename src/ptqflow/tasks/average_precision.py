"""COCO's mean average precision, for many bootstrap resamples at once.

The result equals pycocotools', which is too slow to repeat for each resample. Here detections are
matched to objects once, and a resample only changes how often each image counts.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools.mask import iou

# These four are COCOeval's defaults. The limit on detections is for each class and image.
RECALLS = np.linspace(0, 1, 101)
IOUS = np.linspace(0.5, 0.95, 10)
MAX_DETECTIONS = 100
MAX_AREA = 1e10
# Only this many resamples are computed at once, to bound memory.
CHUNK = 64


class Matches(NamedTuple):
    """One image's detections of one class. `hits` and `ignored` are IoU thresholds x boxes."""

    image: int
    object_count: int
    scores: np.ndarray
    hits: np.ndarray
    ignored: np.ndarray


def average_precisions(
    predicted: Sequence[np.ndarray], truth: Sequence[Any], counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mAP over IoUs 0.5 to 0.95, and at IoU 0.5, for each resample in `counts`."""
    by_class = defaultdict(list)
    for image, boxes in enumerate(predicted):
        objects = np.array(truth[image], np.float64).reshape(-1, 6)
        for label in {*boxes[:, 0].tolist(), *objects[:, 0].tolist()}:
            match = _match(image, boxes[boxes[:, 0] == label], objects[objects[:, 0] == label])
            by_class[label].append(match)
    totals, classes = np.zeros((len(counts), len(IOUS))), np.zeros(len(counts))
    for _, matches in sorted(by_class.items()):
        images, objects_by_image, scores, hits, ignored = zip(*matches, strict=True)
        object_counts = counts[:, images] @ np.array(objects_by_image, float)
        order = np.argsort(-np.concatenate(scores), kind="stable")
        origins = np.repeat(images, list(map(len, scores)))[order]
        is_hit, is_ignored = np.hstack(hits)[:, order], np.hstack(ignored)[:, order]
        for start in range(0, len(counts), CHUNK):
            rows = slice(start, start + CHUNK)
            totals[rows] += _class_ap(
                counts[rows, origins], is_hit, is_ignored, object_counts[rows]
            )
        classes += object_counts > 0
    means = 100 * totals / np.where(classes, classes, np.nan)[:, None]
    return means.mean(1), means[:, 0]


def _match(image: int, boxes: np.ndarray, objects: np.ndarray) -> Matches:
    """Match boxes to objects greedily by score. An unmatched box on a crowd region is ignored."""
    boxes = boxes[np.argsort(-boxes[:, 5], kind="stable")[:MAX_DETECTIONS]].astype(np.float64)
    objects = objects[objects[:, 3] * objects[:, 4] >= 0]  # COCOeval ignores negative areas.
    is_crowd = objects[:, 5] > 0
    hits, ignored = np.zeros((2, len(IOUS), len(boxes)), bool)
    if len(boxes) and len(objects):
        overlaps = iou(boxes[:, 1:5], objects[:, 1:5], is_crowd.tolist())
        is_free = np.tile(~is_crowd, (len(IOUS), 1))
        for box in np.flatnonzero(overlaps.max(1) >= IOUS[0]):
            available = np.where(is_free, overlaps[box], 0)
            hits[:, box] = is_hit = available.max(1) >= IOUS
            # If overlaps tie, COCOeval takes the last object, so search in reverse.
            is_free[is_hit, -1 - available[is_hit, ::-1].argmax(1)] = False
        areas, on_crowd = boxes[:, 3] * boxes[:, 4], overlaps[:, is_crowd].max(1, initial=0)
        ignored = ~hits & ((on_crowd >= IOUS[:, None]) | (areas < 0) | (areas > MAX_AREA))
    return Matches(image, int((~is_crowd).sum()), boxes[:, 5], hits, ignored)


def _class_ap(
    counts: np.ndarray, hits: np.ndarray, ignored: np.ndarray, object_counts: np.ndarray
) -> np.ndarray:
    """Compute a class's AP for each resample and IoU, from its detections sorted by score."""
    detected, result = counts.cumsum(1), np.zeros((len(counts), len(IOUS)))
    for step in range(len(IOUS)):
        # Precision only rises at a true positive, so the other detections need no evaluation.
        at, ignored_at = np.flatnonzero(hits[step]), np.flatnonzero(ignored[step])
        ignored_so_far = np.pad(counts[:, ignored_at].cumsum(1), ((0, 0), (1, 0)))
        counted = detected[:, at] - ignored_so_far[:, ignored_at.searchsorted(at)]
        true_positives = counts[:, at].cumsum(1, np.float64)
        precision = true_positives / np.maximum(counted, 1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        recall = true_positives / np.maximum(object_counts, 1)[:, None]
        reached = RECALLS.searchsorted(recall, "right")
        result[:, step] = (best_from_here * np.diff(reached, prepend=0)).sum(1) / len(RECALLS)
    return result
