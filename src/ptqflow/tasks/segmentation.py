"""A class for each pixel: the mean intersection over union, at the masks' own resolution."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import MASK_FOLDERS
from ptqflow.data.labels.array_label import WHOLE, ArrayLabel, Window
from ptqflow.data.labels.nearby import warn_of_unused
from ptqflow.data.labels.paired import VOID, parallel_folder, with_paired_files
from ptqflow.data.model_config.huggingface import reduces_labels
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.drawing import class_colour, thumbnail
from ptqflow.tasks.intervals import bootstrapped, countings, mean
from ptqflow.tasks.maps import on_label, pixel_map
from ptqflow.tasks.metrics import Metric, Score
from ptqflow.tasks.task import NEAR_CHANCE, Change, LabelContext, Task, sample_pairs
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

MIOU = Metric("miou", "mIoU", "%", judges=True)
AGREEMENT = Metric("pixel_agreement", "Pixel agreement", "%")
# A label and a prediction are packed into one number, with this many bits for each.
BITS = 16
# A sigmoid may overshoot 1 by its last bits.
SLACK = 1e-3


class Masks(NamedTuple):
    # For each model, rows of a label, a prediction, and how many pixels have both.
    tallies: tuple[np.ndarray, ...]
    # Small, for the report.
    before: ArrayLabel
    after: ArrayLabel
    changed: float
    # None for a model that gives class indices, and not scores.
    classes: int | None


@dataclass(frozen=True)
class Segmentation(Task[Masks]):
    @classmethod
    def read_labels(
        cls, entries: list[Entry], path: Path | None, labelling: LabelContext
    ) -> list[Entry]:
        if entries[0].kind != "images":
            return entries
        if not (path := path or parallel_folder(entries, MASK_FOLDERS)):
            warn_of_unused(entries, "segmentation is scored by masks, a picture for each sample")
            return entries
        is_reduced = labelling.reads_model_config and reduces_labels(labelling.loader.model_config)
        return with_paired_files(entries, path, "mask", labelling.offset or -is_reduced)

    def observe(self, wanted: Arrays, got: Arrays, batch: Batch) -> list[Masks]:
        seen = []
        for of_float, of_quantized, label in sample_pairs(wanted, got, batch):
            maps = [pixel_map(outputs, self.facts) for outputs in (of_float, of_quantized)]
            # One channel is a class index, a probability, or else a logit.
            if len(maps[0]) == 1 and maps[0].min() >= 0 and not (maps[0] % 1).any():
                maps = [
                    np.rint(np.nan_to_num(own)).clip(0, 2**BITS - 1).astype(int) for own in maps
                ]
            threshold = 0.5 if np.abs(maps[0] - 0.5).max() <= 0.5 + SLACK else 0.0
            before, after = (_classes(own, own.shape[1:], WHOLE, threshold) for own in maps)
            tallies = []
            if isinstance(label, ArrayLabel):
                mask = _mask(label, batch)
                found = (_classes(own, mask.shape, label.window, threshold) for own in maps)
                tallies = [_tally(mask, predicted) for predicted in found]
            small = [ArrayLabel.of(thumbnail(m, cv2.INTER_NEAREST_EXACT)) for m in (before, after)]
            classes = max(len(maps[0]), 2) if maps[0].dtype.kind == "f" else None
            changed = float(np.mean(before != after))
            seen.append(Masks(tuple(tallies), small[0], small[1], changed, classes))
        return seen

    def scores(self, seen: Sequence[Masks], labels: Sequence[Any], resamples: int) -> list[Score]:
        counts = countings(len(seen), resamples)
        agreement = bootstrapped(AGREEMENT, mean(counts, [100 - 100 * s.changed for s in seen]))
        if not all(own.tallies for own in seen):
            return [agreement]
        before, after = (_mean_iou(counts, *_areas(seen, side)) for side in (0, 1))
        return [bootstrapped(MIOU, after, before), agreement]

    def is_near_chance(self, seen: Sequence[Masks], labels: Sequence[Any], score: float) -> bool:
        """Chance is to give every pixel the commonest class."""
        labelled = _areas(seen, 0)[1].sum(0)
        chance = 100 * labelled.max() / labelled.sum() / np.count_nonzero(labelled)
        if is_near := bool(score <= chance + NEAR_CHANCE * (100 - chance)):
            log.warning(
                "The float model's mIoU is %.1f, and one class everywhere would give %.1f. Check "
                "the recipe, and the masks' class numbers (data.label_offset).",
                score,
                chance,
            )
        return is_near

    def difference(self, seen: Masks) -> float:
        return seen.changed

    def describe(self, seen: Masks, label: Any) -> Change:
        return Change("", f"{100 * seen.changed:.2g}% of the pixels differ")

    def draw(self, seen: Masks, picture: np.ndarray, scale: float) -> list[np.ndarray]:
        """A tint for each class but the first, and red where the quantized model differs."""
        size, how = picture.shape[1::-1], cv2.INTER_NEAREST_EXACT
        masks = [
            cv2.resize(np.asarray(m), size, interpolation=how) for m in (seen.before, seen.after)
        ]
        drawn = []
        for mask in masks:
            colours = np.array([class_colour(n) for n in range(int(mask.max()) + 1)]).take(
                mask.astype(int), 0
            )
            drawn.append(
                np.where(mask[..., None], (picture + colours) // 2, picture).astype(np.uint8)
            )
        drawn[1][masks[0] != masks[1]] = (255, 0, 0)
        return drawn


def _mask(label: ArrayLabel, batch: Batch) -> np.ndarray:
    mask = np.squeeze(np.asarray(label))
    if mask.ndim != 2 or mask.max() >= 2**BITS:
        raise InputError(
            f"The label of {batch.names[0]} is no mask: its shape is {label.shape}, and it "
            f"reaches {mask.max()}.\nGive one class index for each pixel."
        )
    return mask


def _classes(
    maps: np.ndarray, size: tuple[int, ...], window: Window, threshold: float
) -> np.ndarray:
    """Scores are resized before the best is chosen, a channel at a time."""
    best = on_label(maps[0], size, window)
    if maps.dtype.kind != "f":
        return best.astype(np.uint16)
    chosen = (best > threshold if len(maps) == 1 else np.zeros(size)).astype(np.uint16)
    for index in range(1, len(maps)):
        scores = on_label(maps[index], size, window)
        chosen[scores > best] = index
        best = np.maximum(best, scores)
    return chosen


def _tally(mask: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    # A negative class is what data.label_offset left of an "unlabelled" one.
    known = mask >= 0
    pairs, pixels = np.unique(
        mask[known].astype(np.int64) << BITS | predicted[known], return_counts=True
    )
    return np.column_stack([*np.divmod(pairs, 2**BITS), pixels])


def _areas(seen: Sequence[Masks], side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Samples x classes: the pixels that are right, labelled, and predicted."""
    tallies = [own.tallies[side] for own in seen]
    samples = np.repeat(np.arange(len(seen)), list(map(len, tallies)))
    labels, predicted, pixels = np.concatenate(tallies).T
    stated = max(own.classes or 0 for own in seen)
    if set(labels) <= {0, VOID} and (stated or predicted.max(initial=0) + 1) <= 2:
        labels = np.minimum(labels, 1)  # Black and white.
    known = (labels != VOID) | (stated > VOID)
    if not known.any():
        raise InputError(
            f"The masks hold only {VOID}, which is no class.\nGive masks with classes."
        )
    classes = stated or max(labels[known].max(), predicted.max()) + 1
    if labels[known].max() >= classes:
        raise InputError(
            f"The masks hold class {labels[known].max()}, but the model's run from 0 to "
            f"{classes - 1}.\nSave class indices as PNG, with {VOID} for no class, and check "
            "data.label_offset. For no labels, set data.evaluation_labels to none."
        )
    areas = np.zeros((3, len(seen), classes))
    columns = (labels, labels == predicted), (labels, True), (predicted, True)
    for area, (index, counted) in zip(areas, columns, strict=True):
        np.add.at(area, (samples[known], index[known]), (pixels * counted)[known])
    return areas[0], areas[1], areas[2]


def _mean_iou(
    counts: np.ndarray, right: np.ndarray, labelled: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """Over the classes that are labelled or predicted anywhere."""
    both, either = counts @ right, counts @ (labelled + predicted - right)
    present = np.count_nonzero(either, axis=1)
    return np.asarray(100 * (both / np.maximum(either, 1)).sum(1) / np.maximum(present, 1))
