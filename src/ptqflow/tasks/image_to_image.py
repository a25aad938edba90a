"""Image-to-image models: PSNR and SSIM against target images, or else against the float model."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np
import scipy

from ptqflow.data.entries import Entry
from ptqflow.data.labels.array_label import ArrayLabel
from ptqflow.data.labels.paired import Content, parallel_folder, with_paired_files
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.drawing import as_jpeg, from_jpeg, thumbnail
from ptqflow.tasks.intervals import bootstrapped, mean, resample_counts
from ptqflow.tasks.label_context import LabelContext
from ptqflow.tasks.maps import channels_first, on_label, pixel_map
from ptqflow.tasks.metrics import Metric, Score
from ptqflow.tasks.pixel_labels import LABEL_FOLDERS
from ptqflow.tasks.task import Change, Clues, Task, sample_pairs
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

PSNR = Metric("psnr", "PSNR", "dB", "dB", judges=True)
SSIM = Metric("ssim", "SSIM", change_unit="", style=".4f")
# Stands in for the infinite PSNR of identical images.
MAX_PSNR = 100.0
# The window and the two stabilizing constants of SSIM, as scikit-image has them by default.
SSIM_WINDOW, SSIM_K1, SSIM_K2 = 7, 0.01, 0.03


class Compared(NamedTuple):
    """A target and both models' outputs, as channels x height x width on one scale."""

    target: np.ndarray
    results: list[np.ndarray]
    peak: float
    # The pixels that the target has a value for.
    known: np.ndarray | None = None


class ImageQuality(NamedTuple):
    # PSNR and SSIM of the float and the quantized model against the target, if there is one.
    on_target: list[tuple[float, float]]
    # The PSNR of a flat image of the target's mean colour, which is this task's chance level.
    flat: float
    # PSNR and SSIM of the quantized model against the float model.
    mutual: tuple[float, float]
    thumbnails: list[bytes]


class ImageToImage(Task[ImageQuality]):
    content: ClassVar[Content] = "picture"

    @classmethod
    def recognizes(cls, clues: Clues) -> bool:
        return clues.pixel_labels == cls.content

    @classmethod
    def read_labels(
        cls, entries: list[Entry], path: Path | None, context: LabelContext
    ) -> list[Entry]:
        if entries[0].kind != "images":
            return entries
        path = path or parallel_folder(entries, LABEL_FOLDERS[cls.content])
        return with_paired_files(entries, path, cls.content) if path else entries

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[ImageQuality]:
        records = []
        for *outputs, label in sample_pairs(reference, quantized, batch):
            before, after = (
                np.nan_to_num(pixel_map(output, self.facts).astype("f8")) for output in outputs
            )
            low, span = before.min(), float(np.ptp(before)) or 1.0
            on_target, flat = [], 0.0
            if isinstance(label, ArrayLabel):
                target, results, peak, known = self.compared(label, before, after)
                on_target = [_quality(target, result, peak, known) for result in results]
                flat = _psnr(target, target.mean((1, 2), keepdims=True), peak, known)
            small = [self._thumbnail((output - low) / span) for output in (before, after)]
            records.append(ImageQuality(on_target, flat, _quality(before, after, span), small))
        return records

    def compared(self, label: ArrayLabel, before: np.ndarray, after: np.ndarray) -> Compared:
        """Bring both outputs to the target's size, colour order and value range."""
        target = channels_first(np.squeeze(np.asarray(label)), self.facts)
        is_file = target.dtype == np.uint8
        if is_file and len(target) == 3 and len(before) == 1:
            target = cv2.cvtColor(np.moveaxis(target, 0, 2), cv2.COLOR_RGB2GRAY)[None]
        elif is_file and self.facts.recipe and self.facts.recipe.color == "bgr":
            target = target[::-1]
        if len(target) != len(before):
            raise InputError(
                f"A target has {len(target)} channels, and the model's output {len(before)}.\n"
                "Give targets like the output, or check the recipe's task."
            )
        results = self.aligned(label, target.shape[1:], before, after)
        if not is_file:
            return Compared(target, results, float(np.ptp(target)) or 1.0)
        gain, shift = min(
            self._byte_scales(len(target)),
            key=lambda s: np.square(results[0] * s[0] + s[1] - target).sum(),
        )
        return Compared(target, [(result * gain + shift).clip(0, 255) for result in results], 255.0)

    @staticmethod
    def aligned(label: ArrayLabel, size: tuple[int, ...], *outputs: np.ndarray) -> list[np.ndarray]:
        return [
            np.stack([on_label(plane, size, label.window) for plane in output])
            for output in outputs
        ]

    def scores(
        self, records: Sequence[ImageQuality], labels: Sequence[Any], resamples: int
    ) -> list[Score]:
        counts, scores = resample_counts(len(records), resamples), []
        for column, metric in enumerate((PSNR, SSIM)):
            if all(record.on_target for record in records):
                sides = (
                    mean(counts, [s.on_target[side][column] for s in records]) for side in (1, 0)
                )
                scores.append(bootstrapped(metric, *sides))
            else:
                metric = dataclasses.replace(metric, title=f"{metric.title} to float", judges=False)
                scores.append(
                    bootstrapped(metric, mean(counts, [s.mutual[column] for s in records]))
                )
        return scores

    def is_near_chance(
        self, records: Sequence[ImageQuality], labels: Sequence[Any], score: float
    ) -> bool:
        flat = sum(record.flat for record in records) / len(records)
        if score <= flat:
            log.warning(
                "The float model's PSNR is %.1f dB, and a flat image would have %.1f. Most "
                "likely the recipe or the targets are not this model's.",
                score,
                flat,
            )
        return score <= flat

    def difference(self, record: ImageQuality) -> float:
        return MAX_PSNR - record.mutual[0]

    def describe(self, record: ImageQuality, label: Any) -> Change:
        return Change("", f"a PSNR of {record.mutual[0]:.1f} dB to float")

    def draw(self, record: ImageQuality, image: np.ndarray, scale: float) -> list[np.ndarray]:
        return list(map(from_jpeg, record.thumbnails))

    def _byte_scales(self, channels: int) -> list[tuple[Any, Any]]:
        """List the usual gains and shifts from an output to bytes.

        No file states which one a model uses, so the best fit of the float model decides.
        """
        scales: list[tuple[Any, Any]] = [(255, 0), (1, 0), (127.5, 127.5)]
        if (recipe := self.facts.recipe) and recipe.channels == channels:
            gain, shift = (
                recipe.divisor * np.reshape(v, (-1, 1, 1)) for v in (recipe.std, recipe.mean)
            )
            scales.append((gain, shift))
        return scales

    def _thumbnail(self, fractions: np.ndarray) -> bytes:
        planes = fractions[:3] if len(fractions) >= 3 else fractions[:1]
        planes = planes[::-1] if self.facts.recipe and self.facts.recipe.color == "bgr" else planes
        return as_jpeg(thumbnail(np.moveaxis(255 * planes.clip(0, 1), 0, 2).astype(np.uint8)))


def _psnr(target: np.ndarray, result: np.ndarray, peak: float, known: np.ndarray | None) -> float:
    errors = np.square(target - result.astype(np.float64))
    noise = errors.mean() if known is None else errors[known].mean()
    return float(min(10 * np.log10(peak**2 / noise), MAX_PSNR)) if noise else MAX_PSNR


def _quality(
    target: np.ndarray, result: np.ndarray, peak: float, known: np.ndarray | None = None
) -> tuple[float, float]:
    if min(target.shape[1:]) < SSIM_WINDOW or target.shape != result.shape:
        raise InputError(
            f"Images of {target.shape} and {result.shape} cannot be compared: they must be "
            f"alike, and {SSIM_WINDOW} pixels a side or more.\nCheck the recipe's task."
        )
    filled = result if known is None else np.where(known, result, target)
    similarity = _ssim(target.astype(np.float64), filled.astype(np.float64), peak)
    return _psnr(target, result, peak, known), similarity


def _ssim(x: np.ndarray, y: np.ndarray, peak: float) -> float:
    """Compute the mean SSIM (Wang et al., 2004) of all windows that lie inside the image."""

    def local_mean(values: np.ndarray) -> np.ndarray:
        edge = SSIM_WINDOW // 2
        means = scipy.ndimage.uniform_filter(values, SSIM_WINDOW, axes=(1, 2))
        return np.asarray(means[:, edge:-edge, edge:-edge])

    mean_x, mean_y = local_mean(x), local_mean(y)
    unbiased = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    variances = unbiased * (local_mean(x * x + y * y) - mean_x**2 - mean_y**2)
    covariance = unbiased * (local_mean(x * y) - mean_x * mean_y)
    c1, c2 = (SSIM_K1 * peak) ** 2, (SSIM_K2 * peak) ** 2
    luminance = (2 * mean_x * mean_y + c1) / (mean_x**2 + mean_y**2 + c1)
    return float(np.mean(luminance * (2 * covariance + c2) / (variances + c2)))
