"""Check the library's keyword arguments, and sort them into option dataclasses."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptqflow.data.facts import DataFacts
from ptqflow.evaluation.choose import CustomMetricOptions, task_for
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError
from ptqflow.utils.options import Count, parse, unknown_key


@dataclass(frozen=True)
class LabelOptions(CustomMetricOptions):
    """Where the labels of data in files are, and how they map to the model's classes."""

    labels: str | None = None
    classes: str | None = None
    label_offset: int = 0

    @property
    def describes_labels(self) -> bool:
        return bool(self.labels or self.classes or self.label_offset)


@dataclass(frozen=True)
class ScoringOptions(LabelOptions):
    """The keywords of `ONNXModule.evaluate` that params.yaml does not have under `evaluate`."""

    limit: Count | None = None
    experiment: str | None = None
    report: str | None = None


@dataclass(frozen=True)
class DropOptions(LabelOptions):
    """How the accuracy drop that `budget_drop` limits is measured."""

    # The user's functions. `check` makes sure that they are callable.
    metric: Any = None
    postprocess: Any = None

    def check(self, budget_drop: float | None) -> None:
        for key, value in vars(self).items():
            is_set = value and value != getattr(DropOptions, key)
            if is_set and budget_drop is None:
                raise InputError(f"Only budget_drop uses {key}.\nSet that, or leave {key} out.")
        for key, function in (("metric", self.metric), ("postprocess", self.postprocess)):
            if function is not None and not callable(function):
                raise InputError(f"{key} is no function.\nPass the function itself, not its name.")

    def task(self, facts: DataFacts) -> Task[Any]:
        metrics = {"metric": self.metric} if self.metric else None
        return task_for(facts, self.postprocess, metrics, self)


def sort_options(keywords: dict[str, Any], *classes: Any) -> list[Any]:
    """Build an instance of each dataclass from the keywords that name its fields."""
    fields = [[field.name for field in dataclasses.fields(cls)] for cls in classes]
    valid = list(itertools.chain(*fields))
    for key in keywords:
        if key not in valid:
            raise unknown_key(key, valid)
    if isinstance(keywords.get("labels"), list | tuple | np.ndarray):
        raise InputError(
            "labels names a file, and cannot hold the labels themselves.\n"
            "Give the samples as (input, label) pairs instead."
        )
    return [
        parse(cls, {name: keywords[name] for name in names if name in keywords})
        for cls, names in zip(classes, fields, strict=True)
    ]
