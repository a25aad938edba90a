"""Metrics that the user supplies as functions of predictions and labels."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ptqflow.data.labels.array_label import ArrayLabel
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.metrics import CUSTOM, Score, bootstrapped, resample_counts
from ptqflow.tasks.task import Task, by_sample
from ptqflow.utils.errors import InputError
from ptqflow.utils.progress import progress

log = logging.getLogger(__name__)

Function = Callable[[list[Any], list[Any]], float]
# Custom metrics get fewer resamples, since each calls the user's possibly slow function twice.
CUSTOM_RESAMPLES = 200


class Predictions(NamedTuple):
    before: Any
    after: Any
    name: str


@dataclass(frozen=True)
class CustomTask(Task[Predictions]):
    functions: Mapping[str, Function] = field(default_factory=dict)
    postprocess: Callable[[Arrays], Any] | None = None
    lower_is_better: bool = False
    resamples: int = CUSTOM_RESAMPLES

    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Predictions]:
        before, after = (by_sample(outputs, len(batch.names)) for outputs in (reference, quantized))
        if self.postprocess:
            before, after = list(map(self.postprocess, before)), list(map(self.postprocess, after))
        return list(map(Predictions, before, after, batch.names))

    def scores(self, records: list[Predictions], labels: list[Any], resamples: int) -> list[Score]:
        # Without a label, pass the sample's name, so that the user's function can look one up.
        truth = [r.name if x is None else x for r, x in zip(records, labels, strict=True)]
        truth = [np.asarray(label) if isinstance(label, ArrayLabel) else label for label in truth]
        sides = [record.before for record in records], [record.after for record in records]
        counts, scores = resample_counts(len(records), self.resamples if resamples else 0)[1:], []
        for key, function in self.functions.items():
            # Score the quantized model last, in case the function saves its predictions to a file.
            of_float = _checked(function(list(sides[0]), list(truth)))
            draws = _resampled(key, function, sides, truth, counts)
            quantized = _checked(function(list(sides[1]), list(truth)))
            before, after = np.array([(of_float, quantized), *draws]).T
            metric = replace(CUSTOM, lower_is_better=self.lower_is_better)
            if key != CUSTOM.key:
                metric = replace(metric, key=key, title=key, is_main=False)
            scores.append(bootstrapped(metric, after, before))
        return scores


def _checked(result: Any) -> float:
    if not isinstance(result, int | float | np.number) or not np.isfinite(result):
        cure = "Return one finite number. If lower is better, set lower_is_better."
        raise InputError(f"The metric function returned {str(result)[:60]}.\n{cure}")
    return float(result)


def _resampled(
    key: str, function: Function, sides: Sequence[list[Any]], truth: list[Any], counts: np.ndarray
) -> list[list[float]]:
    """Score both models on each resample. Return [] if the function fails on over half of them."""
    draws, failures = [], []
    for row in progress(counts, "Resampling", len(counts)):
        chosen = np.repeat(np.arange(len(truth)), row.astype(int)).tolist()
        try:
            with warnings.catch_warnings(action="ignore"):
                samples = ([side[n] for n in chosen] for side in sides)
                results = [function(sample, [truth[n] for n in chosen]) for sample in samples]
            draws.append(list(map(_checked, results)))
        except Exception as error:  # A resample may lack a class that the function needs.
            failures.append(str(error).partition("\n")[0][:120])
            draws.append([np.nan, np.nan])
    if 2 * len(failures) > len(counts):
        log.warning("%s has no interval: it fails on samples that repeat (%s)", key, failures[0])
        return []
    return draws
