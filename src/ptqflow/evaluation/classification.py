"""Top-1 and top-5, with an interval for the difference between two models on the same samples."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ptqflow.base.errors import InputError
from ptqflow.data.samples import Arrays, Batch
from ptqflow.evaluation.task import by_sample, paired

log = logging.getLogger(__name__)

Z_95 = 1.959964


class Ranking(NamedTuple):
    best: list[int]
    classes: int


@dataclass(frozen=True)
class Classification:
    # How many outputs the labels assume, when they came from a list or from sorted folders.
    expected_classes: int | None = None
    postprocess: Callable[[Arrays], Any] | None = None
    metric: str = "top1"

    def predict(self, outputs: Arrays, batch: Batch) -> list[Any]:
        count = len(batch.names)
        candidates = list(outputs.values())
        if self.postprocess:
            candidates = [
                np.stack([np.ravel(self.postprocess(s)) for s in by_sample(outputs, count)])
            ]
        rows = [
            scores.reshape(count, -1)
            for scores in candidates
            if scores.dtype.kind == "f"
            and scores.size > count
            and scores.size // count in scores.shape
        ]
        fitting = [scores for scores in rows if scores.shape[1] == self.expected_classes] or rows
        if not fitting:
            return []
        order = np.argsort(-fitting[0], axis=1, kind="stable")
        return [Ranking(best, order.shape[1]) for best in order[:, :5].tolist()]

    def compare(
        self, wanted: Sequence[Any], got: Sequence[Any], labels: Sequence[Any], names: Sequence[str]
    ) -> dict[str, float]:
        labelled = all(isinstance(label, int) for label in labels)
        if not len(wanted) == len(got) == len(labels):
            if labelled:
                log.warning("No output is a row of class scores, so the labels go unused.")
            return {}
        figures = {
            "agreement": 100
            * float(np.mean([a.best[0] == b.best[0] for a, b in zip(wanted, got, strict=True)]))
        }
        if not labelled:
            return figures
        self.check_labels(wanted[0].classes, labels)
        for k in (5, 1):
            before, after = (
                np.array([label in r.best[:k] for r, label in zip(side, labels, strict=True)])
                for side in (wanted, got)
            )
            low, high = paired_interval(before, after)
            interval = {f"top{k}_change_low": low, f"top{k}_change_high": high}
            figures = (
                paired(f"top{k}", 100 * float(before.mean()), 100 * float(after.mean()))
                | interval
                | figures
            )
        return figures

    def check_labels(self, classes: int, labels: Sequence[int]) -> None:
        if self.expected_classes not in (None, classes):
            raise InputError(
                f"The labels assume {self.expected_classes} classes, but the model scores "
                f"{classes}.\n"
                "Set data.classes to a file of all the model's classes, one a line, in "
                "its order and with no title. "
                "If its first class is a background, set data.label_offset to 1. "
                "If the folders are no classes, set data.evaluation_labels to none."
            )
        if not 0 <= min(labels) <= max(labels) < classes:
            raise InputError(
                f"The labels run from {min(labels)} to {max(labels)}, but the model's classes from "
                f"0 to {classes - 1}.\nCheck data.classes and data.label_offset."
            )


def paired_interval(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """Agresti and Min's 95% interval for a change in accuracy, in points."""
    gained, lost = int((after & ~before).sum()) + 0.5, int((before & ~after).sum()) + 0.5
    count = len(before) + 2
    change = (gained - lost) / count
    margin = Z_95 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return 100 * max(change - margin, -1), 100 * min(change + margin, 1)
