"""Object detection: COCO's mean average precision."""

import functools
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from pycocotools.mask import iou

from ptqflow.data.entries import Entry
from ptqflow.data.labels.box_files import BoxReader
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.average_precision import average_precisions
from ptqflow.tasks.box_labels import has_class_count, resolve_boxes
from ptqflow.tasks.decoders import ULTRALYTICS, clipped, decode
from ptqflow.tasks.labelling import LabelContext, Split
from ptqflow.tasks.metrics import MAP, Metric, Score, bootstrapped, resample_counts
from ptqflow.tasks.task import Change, Task, sample_pairs
from ptqflow.utils.errors import InputError, listing

MAP50 = Metric("map50", "mAP at IoU 0.5")
# A float model below this mAP is almost surely set up wrongly.
SUSPECT_MAP = 2.0
# The report draws boxes that score at least CONFIDENT. A box counts as unchanged if the other model
# has a box of that class with a score of at least PRESENT and an IoU of at least IN_PLACE.
CONFIDENT, PRESENT, IN_PLACE = 0.5, 0.3, 0.5
KEPT_COLOUR, CHANGED_COLOUR = (40, 200, 90), (255, 40, 40)


class Detections(NamedTuple):
    # The float and the quantized model's boxes, as rows of class, left, top, width, height, score.
    before: np.ndarray
    after: np.ndarray


class Detection(Task[Detections]):
    @classmethod
    def read_labels(cls, entries: Split, path: Path | None, context: LabelContext) -> Split:
        fits = functools.partial(has_class_count, context)
        has_custom_scoring = context.loader.has_custom_scoring
        reader = BoxReader(context.classes, context.found_classes, fits, has_custom_scoring)
        if (boxes := reader.read(entries, path)) is None:
            context.warn_of_files_above(entries)
            return [Entry(entry.path, entry.name) for entry in entries]
        return [Entry(e.path, e.name, label=label) for e, label in zip(entries, boxes, strict=True)]

    resolve_labels = staticmethod(resolve_boxes)

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Detections]:
        if self.facts.recipe is None:
            return []  # Without a recipe, the boxes cannot be mapped to the image.
        try:
            return [
                Detections(self._boxes(before, batch, row), self._boxes(after, batch, row))
                for row, (before, after, _) in enumerate(sample_pairs(reference, quantized, batch))
            ]
        except InputError:
            if batch.labels[0] is None:
                return []  # Without labels, boxes are only drawn in the report, so go on.
            raise

    def reads_all(self, outputs: Arrays) -> bool:
        """mAP covers every output except those of rank 4, such as prototype masks."""
        return all(array.ndim < 4 for array in outputs.values())

    def scores(self, records: list[Detections], labels: list[Any], resamples: int) -> list[Score]:
        if not records or not all(isinstance(rows, list) for rows in labels):
            return []
        if all(row[5] for rows in labels for row in rows):
            return []  # COCO's metric ignores crowd boxes, so nothing is left to score.
        counts = resample_counts(len(records), resamples)
        before = average_precisions([record.before for record in records], labels, counts)
        after = average_precisions([record.after for record in records], labels, counts)
        return [bootstrapped(*row) for row in zip((MAP, MAP50), after, before, strict=True)]

    def is_near_chance(self, records: list[Detections], labels: list[Any], score: float) -> bool:
        if score < SUSPECT_MAP:
            MAP.warn_of_chance(score, "chance is 0", "the recipe, its decoder and the class order")
        return score < SUSPECT_MAP

    def difference(self, record: Detections) -> float:
        return float(len(_unmatched(*record)) + len(_unmatched(*record[::-1])))

    def describe(self, record: Detections, label: Any) -> Change:
        def words(boxes: np.ndarray) -> str:
            counts = Counter(sorted(boxes[boxes[:, 5] >= CONFIDENT, 0].astype(int).tolist()))
            return listing((f"{self.facts.class_name(n)} ({counts[n]})" for n in counts), 4)

        return Change(words(record.before) or "nothing", words(record.after) or "nothing")

    def draw(self, record: Detections, image: np.ndarray, scale: float) -> list[np.ndarray]:
        drawn = [image.copy(), image.copy()]
        for canvas, shown, other in zip(drawn, record, record[::-1], strict=True):
            kept, changed = shown[shown[:, 5] >= CONFIDENT], _unmatched(shown, other)
            for boxes, colour, thickness in (kept, KEPT_COLOUR, 1), (changed, CHANGED_COLOUR, 2):
                pixels = np.rint(boxes[:, 1:5] * scale).clip(-(2**14), 2**14).astype(int)
                for box in pixels.tolist():
                    cv2.rectangle(canvas, box, colour, thickness)
        return drawn

    def _boxes(self, outputs: Arrays, batch: Batch, row: int) -> np.ndarray:
        recipe, names = self.facts.recipe, self.facts.classes
        if recipe is None or recipe.decoder == "none":
            raise InputError("The task is detection, and the recipe has no decoder.\nSet one.")
        shape = next(iter(batch.feed.values())).shape
        size = shape[-2:] if recipe.layout == "nchw" else shape[-3:-1]
        is_batched = max(array.ndim for array in outputs.values()) > 2
        unbatched = {name: a[0] if is_batched and a.ndim > 1 else a for name, a in outputs.items()}
        boxes, classes = decode(recipe.decoder, unbatched, size, self.facts.stated_classes)
        if names and classes not in (None, len(names)):
            raise InputError(
                f"The labels assume {len(names)} classes, but as {recipe.decoder} the "
                f"model scores {classes}.\nSet data.classes to a file of all the model's classes, "
                "in its order and with no title, and check the decoder."
            )
        is_clipped = recipe.decoder in ULTRALYTICS and batch.windows
        return clipped(boxes, batch.windows[row]) if is_clipped else boxes


def _unmatched(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the confident `boxes` that have no match of the same class and place in `others`."""
    boxes, others = boxes[boxes[:, 5] >= CONFIDENT], others[others[:, 5] >= PRESENT]
    if not len(boxes) or not len(others):
        return boxes
    overlaps = iou(boxes[:, 1:5].tolist(), others[:, 1:5].tolist(), [0] * len(others))
    return np.asarray(boxes[~((overlaps >= IN_PLACE) & (boxes[:, :1] == others[:, 0])).any(1)])
