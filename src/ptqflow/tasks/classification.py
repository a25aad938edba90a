"""Classification of images, texts or audio: top-1 and top-5 accuracy."""

import dataclasses
import logging
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptqflow.data.labels import attach
from ptqflow.data.labels.box_files import warn_of_unused_boxes
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.class_labels import GIVE_CLASSES, check_range, resolve_classes, score_counts
from ptqflow.tasks.labelling import LabelContext, Split
from ptqflow.tasks.metrics import TOP1, Z_95, Metric, Score, paired_interval, proportion
from ptqflow.tasks.task import NEAR_CHANCE, Change, Task, by_sample
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

TOP5 = Metric("top5", "Top-5", "%")
AGREEMENT = Metric("agreement", "Top-1 agreement", "%")
AUDIO_NAME = re.compile(r".*(audio|wav).*", re.IGNORECASE)
# An output row longer than SIGNAL_LENGTH counts as a waveform, and not as class scores, if a model
# input has the same length or if the row's autocorrelation at lag 1 exceeds SMOOTH.
SIGNAL_LENGTH, SMOOTH = 1024, 0.8


class Rankings(NamedTuple):
    # The top five classes before and after quantization.
    before: list[int]
    after: list[int]
    classes: int
    is_signal: bool = False


@dataclass(frozen=True)
class Classification(Task[Rankings]):
    postprocess: Callable[[Arrays], Any] | None = None

    @classmethod
    def read_labels(cls, entries: Split, path: Path | None, context: LabelContext) -> Split:
        if path and path.is_dir():
            cure = "Set its decoder, such as yolov8 or detr, or give a CSV of class labels."
            raise InputError(f"{path} looks like boxes, but the recipe has no decoder.\n{cure}")
        outputs = context.loader.model_config.outputs
        if path is None and outputs and not score_counts(outputs):
            cause = "no output is a row of class scores, and for boxes the recipe needs a decoder"
            warn_of_unused_boxes([e for e in entries if e.kind == "images"], cause)
        elif path is None and (labelled := context.from_tables(entries)):
            return labelled
        labelled = attach.with_label_text(entries, path)
        if labelled[0].label is None and labelled[0].kind in ("images", "sounds"):
            context.warn_of_files_above(entries)
        return labelled

    resolve_labels = staticmethod(resolve_classes)

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Rankings]:
        count = len(batch.names)
        before, after = self._rows(reference, count), self._rows(quantized, count)
        widths = {name: rows.shape[1] for name, rows in before.items() if name in after}
        expected = len(self.facts.classes or ())
        # Prefer the output that has one score for each known class.
        if (name := min(widths, key=lambda name: widths[name] != expected, default=None)) is None:
            return []
        is_signal = before[name].shape != after[name].shape or _is_signal(name, before[name], batch)
        tops = (np.argsort(-side[name], kind="stable")[:, :5].tolist() for side in (before, after))
        return [Rankings(a, b, widths[name], is_signal) for a, b in zip(*tops, strict=True)]

    def scores(self, records: list[Rankings], labels: list[Any], resamples: int) -> list[Score]:
        indices = _indices(labels)
        if len(records) != len(labels) or len({record.classes for record in records}) > 1:
            if indices:
                log.warning("No output is a row of class scores, so the labels go unused.")
            return []
        agreement = proportion(AGREEMENT, [r.before[0] == r.after[0] for r in records])
        is_text = isinstance(labels[0], str) and len(set(map(str, labels))) != records[0].classes
        if indices and is_text and self.facts.task is None:
            log.warning("The labels are texts, and not the model's classes, so they go unused.")
            indices = None
        if indices is None:
            if 0 < (known := sum(isinstance(label, int) for label in labels)) < len(labels):
                log.warning(f"Only {known} of {len(labels)} labels are classes, so all go unused.")
            are_signals = 2 * sum(record.is_signal for record in records) > len(records)
            return [] if are_signals else [agreement]
        self._check_labels(records[0].classes, labels, indices)
        # With five classes or fewer, top-5 accuracy is always 100%, so the report hides it.
        top5 = dataclasses.replace(TOP5, is_shown=records[0].classes > 5)
        scores = [_top_k(TOP1, 1, records, indices)]
        if records[0].classes > 2:
            scores.append(_top_k(top5, 5, records, indices))
        return [*scores, agreement]

    def is_near_chance(self, records: list[Rankings], labels: list[Any], score: float) -> bool:
        """Chance is the better of guessing at random and always naming the commonest class."""
        uniform = 100 / records[0].classes
        if score < uniform + NEAR_CHANCE * (100 - uniform):
            suspects = "the recipe and the class order (data.classes, data.label_offset)"
            TOP1.warn_of_chance(score, f"chance is {uniform:.1f}%", suspects)
        chance = max(uniform, 100 * max(Counter(labels).values()) / len(labels))
        margin = Z_95 * math.sqrt(chance * (100 - chance) / len(labels))
        return score <= chance + max(NEAR_CHANCE * (100 - chance), margin)

    def hits(self, records: list[Rankings], labels: list[Any]) -> list[bool] | None:
        indices = _indices(labels) or ()
        return [record.after[0] == n for record, n in zip(records, indices, strict=True)]

    def difference(self, record: Rankings) -> float:
        return float(record.before[0] != record.after[0])

    def describe(self, record: Rankings, label: Any) -> Change:
        named = self.facts.class_name
        truth = named(label) if isinstance(label, int) else label
        truth = truth if isinstance(truth, str) else None
        return Change(named(record.before[0]), named(record.after[0]), truth)

    def _rows(self, outputs: Arrays, count: int) -> Arrays:
        """Select the outputs that could be one row of class scores for each sample."""
        if self.postprocess:
            rows = [np.ravel(self.postprocess(sample)) for sample in by_sample(outputs, count)]
            outputs = {"": np.stack(rows)}
        floats = ((key, a) for key, a in outputs.items() if a.dtype.kind == "f" and a.size > count)
        return {key: a.reshape(count, -1) for key, a in floats if a.size // count in a.shape}

    def _check_labels(self, classes: int, labels: list[Any], indices: list[int]) -> None:
        expected = len(self.facts.classes) if self.facts.classes else None
        if isinstance(labels[0], str):
            attach.refuse_number_lists(dict.fromkeys(labels, "A label"))
            expected = len(set(labels))
        if expected not in (None, classes):
            raise InputError(
                f"The labels assume {expected} classes, but the model scores {classes}.\n"
                f"{GIVE_CLASSES} If its first class is a background, set data.label_offset to 1. "
                "If the folders are not classes, set data.evaluation_labels to none."
            )
        check_range(indices, classes)


def _top_k(metric: Metric, k: int, records: list[Rankings], indices: list[int]) -> Score:
    pairs = zip(records, indices, strict=True)
    before, after = np.array([(n in r.before[:k], n in r.after[:k]) for r, n in pairs]).T
    interval = paired_interval(before, after)
    return Score(metric, 100 * float(after.mean()), 100 * float(before.mean()), interval)


def _indices(labels: list[Any]) -> list[int] | None:
    """Return the labels as class indices, or None. Text labels are numbered in sorted order."""
    if all(isinstance(label, str) for label in labels):
        ranks = {label: rank for rank, label in enumerate(sorted(set(labels)))}
        return [ranks[label] for label in labels]
    is_whole = (isinstance(label, int | float) and not label % 1 for label in labels)
    return list(map(int, labels)) if all(is_whole) else None


def _is_signal(name: str, rows: np.ndarray, batch: Batch) -> bool:
    """Tell whether an output is a waveform, for which a top class means nothing."""
    if AUDIO_NAME.fullmatch(name):
        return True
    if rows.shape[1] <= SIGNAL_LENGTH or not np.isfinite(rows).all():
        return False
    centred = rows - rows.mean(1, keepdims=True, dtype=np.float64)
    is_smooth = (centred[:, 1:] * centred[:, :-1]).sum() > SMOOTH * np.square(centred).sum()
    return bool(is_smooth) or any(a.shape[-1:] == rows.shape[1:] for a in batch.feed.values())
