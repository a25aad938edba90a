"""A picture from a picture: PSNR and SSIM, against target pictures or else the float model's."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np

from ptqflow.data.entries import Entry
from ptqflow.data.labels.array_label import ArrayLabel
from ptqflow.data.labels.paired import Content, parallel_folder, with_paired_files
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.drawing import as_jpeg, from_jpeg, thumbnail
from ptqflow.tasks.intervals import bootstrapped, countings, mean
from ptqflow.tasks.maps import channels_first, on_label, pixel_map
from ptqflow.tasks.metrics import Metric, Score
from ptqflow.tasks.task import Change, LabelContext, Task, sample_pairs
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

PSNR = Metric("psnr", "PSNR", "dB", "dB", judges=True)
SSIM = Metric("ssim", "SSIM", change_unit="", style=".4f")
# Stands for identical pictures.
HIGHEST_PSNR = 100.0
SSIM_WINDOW = 7


class Compared(NamedTuple):
    """Channels x height x width, on one scale."""

    target: np.ndarray
    results: list[np.ndarray]
    peak: float
    # The pixels that the target has a value for.
    known: np.ndarray | None = None


class Pictures(NamedTuple):
    # PSNR and SSIM of the float and the quantized model against the target, if there is one.
    on_target: list[tuple[float, float]]
    # The PSNR of the target's mean, everywhere.
    flat: float
    mutual: tuple[float, float]
    thumbnails: list[bytes]


@dataclass(frozen=True)
class ImageToImage(Task[Pictures]):
    content: ClassVar[Content] = "picture"
    folders: ClassVar[list[str]] = "targets target gt hr clean sharp".split()

    @classmethod
    def read_labels(
        cls, entries: list[Entry], path: Path | None, labelling: LabelContext
    ) -> list[Entry]:
        if entries[0].kind != "images":
            return entries
        path = path or parallel_folder(entries, cls.folders)
        return with_paired_files(entries, path, cls.content) if path else entries

    def observe(self, wanted: Arrays, got: Arrays, batch: Batch) -> list[Pictures]:
        seen = []
        for *outputs, label in sample_pairs(wanted, got, batch):
            before, after = (
                np.nan_to_num(pixel_map(own, self.facts).astype("f8")) for own in outputs
            )
            low, span = before.min(), float(np.ptp(before)) or 1.0
            on_target, flat = [], 0.0
            if isinstance(label, ArrayLabel):
                target, results, peak, known = self.compared(label, before, after)
                on_target = [_quality(target, result, peak, known) for result in results]
                flat = _psnr(target, target.mean((1, 2), keepdims=True), peak, known)
            small = [self._small((own - low) / span) for own in (before, after)]
            seen.append(Pictures(on_target, flat, _quality(before, after, span), small))
        return seen

    def compared(self, label: ArrayLabel, before: np.ndarray, after: np.ndarray) -> Compared:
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
        results = self.placed(label, target.shape[1:], before, after)
        if not is_file:
            return Compared(target, results, float(np.ptp(target)) or 1.0)
        gain, shift = min(
            self._scales(len(target)),
            key=lambda s: np.square(results[0] * s[0] + s[1] - target).sum(),
        )
        return Compared(target, [(own * gain + shift).clip(0, 255) for own in results], 255.0)

    @staticmethod
    def placed(label: ArrayLabel, size: tuple[int, ...], *outputs: np.ndarray) -> list[np.ndarray]:
        return [np.stack([on_label(plane, size, label.window) for plane in own]) for own in outputs]

    def scores(
        self, seen: Sequence[Pictures], labels: Sequence[Any], resamples: int
    ) -> list[Score]:
        counts, scores = countings(len(seen), resamples), []
        for column, metric in enumerate((PSNR, SSIM)):
            if all(own.on_target for own in seen):
                sides = (mean(counts, [s.on_target[side][column] for s in seen]) for side in (1, 0))
                scores.append(bootstrapped(metric, *sides))
            else:
                metric = dataclasses.replace(metric, title=f"{metric.title} to float", judges=False)
                scores.append(bootstrapped(metric, mean(counts, [s.mutual[column] for s in seen])))
        return scores

    def is_near_chance(self, seen: Sequence[Pictures], labels: Sequence[Any], score: float) -> bool:
        flat = sum(own.flat for own in seen) / len(seen)
        if score <= flat:
            log.warning(
                "The float model's PSNR is %.1f dB, and a flat picture would have %.1f. Most "
                "likely the recipe or the targets are not this model's.",
                score,
                flat,
            )
        return score <= flat

    def difference(self, seen: Pictures) -> float:
        return HIGHEST_PSNR - seen.mutual[0]

    def describe(self, seen: Pictures, label: Any) -> Change:
        return Change("", f"a PSNR of {seen.mutual[0]:.1f} dB to float")

    def draw(self, seen: Pictures, picture: np.ndarray, scale: float) -> list[np.ndarray]:
        return list(map(from_jpeg, seen.thumbnails))

    def _scales(self, channels: int) -> list[tuple[Any, Any]]:
        """No file says how an output becomes bytes, so the float model's best fit decides."""
        scales: list[tuple[Any, Any]] = [(255, 0), (1, 0), (127.5, 127.5)]
        if (recipe := self.facts.recipe) and recipe.channels == channels:
            gain, shift = (
                recipe.divisor * np.reshape(v, (-1, 1, 1)) for v in (recipe.std, recipe.mean)
            )
            scales.append((gain, shift))
        return scales

    def _small(self, shares: np.ndarray) -> bytes:
        planes = shares[:3] if len(shares) >= 3 else shares[:1]
        planes = planes[::-1] if self.facts.recipe and self.facts.recipe.color == "bgr" else planes
        return as_jpeg(thumbnail(np.moveaxis(255 * planes.clip(0, 1), 0, 2).astype(np.uint8)))


def _psnr(target: np.ndarray, result: np.ndarray, peak: float, known: np.ndarray | None) -> float:
    errors = np.square(target - result.astype(np.float64))
    noise = errors.mean() if known is None else errors[known].mean()
    return float(min(10 * np.log10(peak**2 / noise), HIGHEST_PSNR)) if noise else HIGHEST_PSNR


def _quality(
    target: np.ndarray, result: np.ndarray, peak: float, known: np.ndarray | None = None
) -> tuple[float, float]:
    from skimage.metrics import structural_similarity

    if min(target.shape[1:]) < SSIM_WINDOW or target.shape != result.shape:
        raise InputError(
            f"Pictures of {target.shape} and {result.shape} cannot be compared: they must be "
            f"alike, and {SSIM_WINDOW} pixels a side or more.\nCheck the recipe's task."
        )
    filled = result if known is None else np.where(known, result, target)
    sides = target.astype(np.float64), filled.astype(np.float64)
    similarity = structural_similarity(*sides, data_range=peak, channel_axis=0)
    return _psnr(target, result, peak, known), float(similarity)
