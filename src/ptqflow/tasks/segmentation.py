"""Semantic segmentation: the mean intersection over union, at the masks' resolution."""

import colorsys
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ptqflow.data.files.folders import MASK_FOLDERS
from ptqflow.data.labels.array_label import WHOLE, ArrayLabel, Window
from ptqflow.data.labels.nearby import warn_of_unused
from ptqflow.data.labels.paired import VOID, parallel_folder, with_paired_files
from ptqflow.data.model_config.huggingface import reduces_labels
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.drawing import thumbnail
from ptqflow.tasks.labelling import LabelContext, Split
from ptqflow.tasks.metrics import Metric, Score, bootstrapped, mean, resample_counts
from ptqflow.tasks.pixel_labels import on_label, pixel_map
from ptqflow.tasks.task import NEAR_CHANCE, Change, Clues, Task, sample_pairs
from ptqflow.utils.errors import InputError

MIOU = Metric("miou", "mIoU", "%", is_main=True)
AGREEMENT = Metric("pixel_agreement", "Pixel agreement", "%")
# A label and a prediction are packed into one number, with this many bits for each.
CLASS_BITS = 16
MAX_CLASS = 2**CLASS_BITS - 1
# Outputs this close to 0..1 count as probabilities, since rounding can make a sigmoid overshoot.
SIGMOID_SLACK = 1e-3
# Hues step by the golden ratio, so that neighbouring classes look different.
HUE_STEP = 0.618034


class Masks(NamedTuple):
    # Each model's sparse confusion matrix: rows of label, prediction and pixel count.
    tallies: tuple[np.ndarray, ...]
    # Thumbnails of the predicted masks, for the report.
    before: ArrayLabel
    after: ArrayLabel
    # The fraction of pixels whose class changed.
    changed: float
    # The number of classes. None for a model that outputs class indices instead of scores.
    classes: int | None


class Segmentation(Task[Masks]):
    @classmethod
    def recognizes(cls, clues: Clues) -> bool:
        return clues.pixel_labels == "mask"

    @classmethod
    def read_labels(cls, entries: Split, path: Path | None, context: LabelContext) -> Split:
        if entries[0].kind != "images":
            return entries
        if not (path := path or parallel_folder(entries, MASK_FOLDERS)):
            warn_of_unused(entries, "segmentation is scored by masks, an image for each sample")
            return entries
        is_reduced = context.reads_model_config and reduces_labels(context.loader.model_config)
        return with_paired_files(entries, path, "mask", context.offset or -is_reduced)

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Masks]:
        records = []
        for of_float, of_quantized, label in sample_pairs(reference, quantized, batch):
            maps = [pixel_map(outputs, self.facts) for outputs in (of_float, of_quantized)]
            # A single channel holds class indices, probabilities or logits.
            if len(maps[0]) == 1 and maps[0].min() >= 0 and not (maps[0] % 1).any():
                maps = [np.rint(np.nan_to_num(m)).clip(0, MAX_CLASS).astype(int) for m in maps]
            threshold = 0.5 if np.abs(maps[0] - 0.5).max() <= 0.5 + SIGMOID_SLACK else 0.0
            before, after = (_classes(m, m.shape[1:], WHOLE, threshold) for m in maps)
            tallies = []
            if isinstance(label, ArrayLabel):
                mask = _mask(label, batch)
                predictions = (_classes(m, mask.shape, label.window, threshold) for m in maps)
                tallies = [_tally(mask, predicted) for predicted in predictions]
            small = [ArrayLabel.of(thumbnail(m, cv2.INTER_NEAREST_EXACT)) for m in (before, after)]
            classes = max(len(maps[0]), 2) if maps[0].dtype.kind == "f" else None
            changed = float(np.mean(before != after))
            records.append(Masks(tuple(tallies), small[0], small[1], changed, classes))
        return records

    def scores(self, records: list[Masks], labels: list[Any], resamples: int) -> list[Score]:
        counts = resample_counts(len(records), resamples)
        agreement = bootstrapped(AGREEMENT, mean(counts, [100 - 100 * s.changed for s in records]))
        if not all(record.tallies for record in records):
            return [agreement]
        before, after = (_mean_iou(counts, _areas(records, side)) for side in (0, 1))
        return [bootstrapped(MIOU, after, before), agreement]

    def is_near_chance(self, records: list[Masks], labels: list[Any], score: float) -> bool:
        """Chance is the score of giving every pixel the commonest class."""
        labelled = _areas(records, 0)[1].sum(0)
        chance = 100 * labelled.max() / labelled.sum() / np.count_nonzero(labelled)
        if is_near := bool(score <= chance + NEAR_CHANCE * (100 - chance)):
            suspects = "the recipe, and the masks' class numbers (data.label_offset)"
            MIOU.warn_of_chance(score, f"one class everywhere would give {chance:.1f}%", suspects)
        return is_near

    def difference(self, record: Masks) -> float:
        return record.changed

    def describe(self, record: Masks, label: Any) -> Change:
        return Change("", f"{100 * record.changed:.2g}% of the pixels differ")

    def draw(self, record: Masks, image: np.ndarray, scale: float) -> list[np.ndarray]:
        """Tint all but class 0, the background. Mark in red where the quantized model differs."""
        size, small = image.shape[1::-1], map(np.asarray, (record.before, record.after))
        masks = [cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT) for mask in small]
        drawn = []
        for mask in masks:
            hues = (0.55 + np.arange(int(mask.max()) + 1) * HUE_STEP) % 1
            palette = np.rint(255 * np.array([colorsys.hsv_to_rgb(hue, 0.85, 1) for hue in hues]))
            tinted = (image + palette[mask.astype(int)]) // 2
            drawn.append(np.where(mask[..., None], tinted, image).astype(np.uint8))
        drawn[1][masks[0] != masks[1]] = (255, 0, 0)
        return drawn


def _mask(label: ArrayLabel, batch: Batch) -> np.ndarray:
    mask = np.squeeze(np.asarray(label))
    if mask.ndim != 2 or mask.max() > MAX_CLASS:
        cause = (
            f"The label of {batch.names[0]} is no mask: shape {label.shape}, maximum {mask.max()}"
        )
        raise InputError(f"{cause}.\nGive one class index for each pixel.")
    return mask


def _classes(maps: np.ndarray, size: tuple[int, ...], window: Window, cutoff: float) -> np.ndarray:
    """Predict each pixel's class. Scores are resized first, a channel at a time to save memory."""
    best = on_label(maps[0], size, window)
    if maps.dtype.kind != "f":
        return best.astype(np.uint16)
    chosen = (best > cutoff if len(maps) == 1 else np.zeros(size)).astype(np.uint16)
    for index in range(1, len(maps)):
        scores = on_label(maps[index], size, window)
        chosen[scores > best] = index
        best = np.maximum(best, scores)
    return chosen


def _tally(mask: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    # Skip unlabelled pixels: a data.label_offset of -1 has moved them from class 0 to -1.
    known = mask >= 0
    packed = mask[known].astype(np.int64) << CLASS_BITS | predicted[known]
    pairs, pixels = np.unique(packed, return_counts=True)
    return np.column_stack([*np.divmod(pairs, 2**CLASS_BITS), pixels])


def _areas(records: list[Masks], side: int) -> np.ndarray:
    """Count the correct, labelled and predicted pixels, each as samples x classes."""
    tallies = [record.tallies[side] for record in records]
    samples = np.repeat(np.arange(len(records)), list(map(len, tallies)))
    labels, predicted, pixels = np.concatenate(tallies).T
    stated = max(record.classes or 0 for record in records)
    if set(labels) <= {0, VOID} and (stated or predicted.max(initial=0) + 1) <= 2:
        labels = np.minimum(labels, 1)  # A binary mask that was saved as 0 and 255.
    known = (labels != VOID) | (stated > VOID)
    if not known.any():
        raise InputError(f"The masks hold only {VOID}, which is no class.\nGive them classes.")
    classes = stated or max(labels[known].max(), predicted.max()) + 1
    if labels[known].max() >= classes:
        raise InputError(
            f"The masks hold class {labels[known].max()}, but the model's run from 0 to "
            f"{classes - 1}.\nSave class indices as PNG, with {VOID} for no class, and check "
            "data.label_offset. For no labels, set data.evaluation_labels to none."
        )
    areas = np.zeros((3, len(records), classes))
    columns = (labels, labels == predicted), (labels, True), (predicted, True)
    for area, (index, counted) in zip(areas, columns, strict=True):
        np.add.at(area, (samples[known], index[known]), (pixels * counted)[known])
    return areas


def _mean_iou(counts: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Average the IoU of the classes that are labelled or predicted, for each resample."""
    correct, labelled, predicted = areas
    intersection, union = counts @ correct, counts @ (labelled + predicted - correct)
    present = np.count_nonzero(union, axis=1)
    return np.asarray(100 * (intersection / np.maximum(union, 1)).sum(1) / np.maximum(present, 1))
