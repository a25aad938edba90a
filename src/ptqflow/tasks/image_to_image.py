"""Image-to-image and depth models: PSNR and SSIM against target images or the float model."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np
import scipy

from ptqflow.data.labels.array_label import ArrayLabel
from ptqflow.data.labels.paired import Content, parallel_folder, with_paired_files
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.drawing import as_jpeg, thumbnail
from ptqflow.tasks.labelling import LabelContext, Split
from ptqflow.tasks.metrics import Metric, Score, bootstrapped, mean, resample_counts
from ptqflow.tasks.pixel_labels import LABEL_FOLDERS, channels_first, on_label, pixel_map
from ptqflow.tasks.task import Change, Clues, Task, sample_pairs
from ptqflow.utils.errors import InputError

PSNR = Metric("psnr", "PSNR", "dB", "dB", is_main=True)
SSIM = Metric("ssim", "SSIM", change_unit="", style=".4f")
# Identical images have an infinite PSNR, which is capped at this value.
MAX_PSNR = 100.0
# The window and the two stabilizing constants of SSIM, as scikit-image has them by default.
SSIM_WINDOW, SSIM_K1, SSIM_K2 = 7, 0.01, 0.03


class Compared(NamedTuple):
    """A target image and both models' outputs, as channels x height x width in one value range."""

    target: np.ndarray
    results: list[np.ndarray]
    # The peak value in the formulas of PSNR and SSIM, such as 255.
    peak: float
    # True where the target has a value, as depth maps have gaps. None if every pixel has one.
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
    def read_labels(cls, entries: Split, path: Path | None, context: LabelContext) -> Split:
        if entries[0].kind != "images":
            return entries
        path = path or parallel_folder(entries, LABEL_FOLDERS[cls.content])
        return with_paired_files(entries, path, cls.content) if path else entries

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[ImageQuality]:
        records = []
        for *outputs, label in sample_pairs(reference, quantized, batch):
            before, after = (np.nan_to_num(pixel_map(o, self.facts).astype("f8")) for o in outputs)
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
            cause = f"A target has {len(target)} channels, and the model's output {len(before)}"
            raise InputError(f"{cause}.\nGive targets like the output, or check the recipe's task.")
        results = [_aligned(output, target, label) for output in (before, after)]
        if not is_file:
            return Compared(target, results, float(np.ptp(target)) or 1.0)
        # The output may span 0..1, 0..255 or -1..1. Take the range that best fits the target.
        scales = self._byte_scales(len(target))
        gain, shift = min(scales, key=lambda s: np.square(results[0] * s[0] + s[1] - target).sum())
        return Compared(target, [(result * gain + shift).clip(0, 255) for result in results], 255.0)

    def scores(self, records: list[ImageQuality], labels: list[Any], resamples: int) -> list[Score]:
        counts, scores = resample_counts(len(records), resamples), []
        for column, metric in enumerate((PSNR, SSIM)):
            if all(record.on_target for record in records):
                before = mean(counts, [record.on_target[0][column] for record in records])
                after = mean(counts, [record.on_target[1][column] for record in records])
                scores.append(bootstrapped(metric, after, before))
            else:
                metric = dataclasses.replace(
                    metric, title=f"{metric.title} to float", is_main=False
                )
                values = [record.mutual[column] for record in records]
                scores.append(bootstrapped(metric, mean(counts, values)))
        return scores

    def is_near_chance(self, records: list[ImageQuality], labels: list[Any], score: float) -> bool:
        flat = sum(record.flat for record in records) / len(records)
        if score <= flat:
            PSNR.warn_of_chance(score, f"a flat image has {flat:.1f}dB", "the recipe and targets")
        return score <= flat

    def difference(self, record: ImageQuality) -> float:
        return MAX_PSNR - record.mutual[0]

    def describe(self, record: ImageQuality, label: Any) -> Change:
        return Change("", f"a PSNR of {record.mutual[0]:.1f} dB to float")

    def draw(self, record: ImageQuality, image: np.ndarray, scale: float) -> list[np.ndarray]:
        encoded = (np.frombuffer(jpeg, np.uint8) for jpeg in record.thumbnails)
        return [np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)) for jpeg in encoded]

    def _byte_scales(self, channels: int) -> list[tuple[Any, Any]]:
        scales: list[tuple[Any, Any]] = [(255, 0), (1, 0), (127.5, 127.5)]
        if (recipe := self.facts.recipe) and recipe.channels == channels:
            gain, shift = (np.reshape(terms, (-1, 1, 1)) for terms in (recipe.std, recipe.mean))
            scales.append((recipe.divisor * gain, recipe.divisor * shift))
        return scales

    def _thumbnail(self, fractions: np.ndarray) -> bytes:
        planes = fractions[:3] if len(fractions) >= 3 else fractions[:1]
        planes = planes[::-1] if self.facts.recipe and self.facts.recipe.color == "bgr" else planes
        return as_jpeg(thumbnail(np.moveaxis(255 * planes.clip(0, 1), 0, 2).astype(np.uint8)))


def _aligned(output: np.ndarray, target: np.ndarray, label: ArrayLabel) -> np.ndarray:
    return np.stack([on_label(plane, target.shape[1:], label.window) for plane in output])


def _psnr(target: np.ndarray, result: np.ndarray, peak: float, known: np.ndarray | None) -> float:
    errors = np.square(target - result.astype(np.float64))
    noise = errors.mean() if known is None else errors[known].mean()
    return float(min(10 * np.log10(peak**2 / noise), MAX_PSNR)) if noise else MAX_PSNR


def _quality(
    target: np.ndarray, result: np.ndarray, peak: float, known: np.ndarray | None = None
) -> tuple[float, float]:
    if min(target.shape[1:]) < SSIM_WINDOW or target.shape != result.shape:
        cause = f"Images of {target.shape} and {result.shape} cannot be compared"
        raise InputError(
            f"{cause}.\nCheck the task: it needs equal sides of {SSIM_WINDOW} or more."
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


class Depth(ImageToImage):
    content: ClassVar[Content] = "depth"

    def compared(self, label: ArrayLabel, before: np.ndarray, after: np.ndarray) -> Compared:
        """Fit the outputs linearly to depth or 1 / depth, as many models give relative values."""
        depths = np.nan_to_num(np.squeeze(np.asarray(label))[None].astype(np.float64), posinf=0)
        # Sensors write 0 where they measured nothing.
        known = depths > 0
        if depths.ndim != 3 or not known.any():
            raise InputError("A depth map holds no depths.\nGive one value above 0 for each pixel.")
        results = [_aligned(output[:1], depths, label) for output in (before, after)]
        terms = np.column_stack([results[0][known], np.ones(known.sum())])
        fits = []
        for target in depths, np.divide(1, depths, out=np.zeros_like(depths), where=known):
            line = np.linalg.lstsq(terms, target[known])[0]
            unexplained = np.var(terms @ line - target[known]) / (np.var(target[known]) or 1)
            fits.append((unexplained, line, target))
        # Both models get the float model's fit, so a shift from quantization counts as error.
        _, (gain, shift), target = min(fits, key=lambda fit: fit[0])
        fitted = [result * gain + shift for result in results]
        return Compared(target, fitted, float(target.max()), known)
