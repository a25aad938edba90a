"""Read a data source with its labels, and choose the task that scores it."""

import os
from dataclasses import dataclass
from typing import Any

from ptqflow.data.facts import DataFacts
from ptqflow.data.loader import Loader
from ptqflow.data.samples import Samples
from ptqflow.evaluation.choose import OwnMetricOptions, task_for
from ptqflow.tasks.datasets.reader import read_samples
from ptqflow.tasks.datasets.splits import DataOptions, choose_split
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError


@dataclass(frozen=True)
class LabelOptions(OwnMetricOptions):
    labels: str | None = None
    classes: str | None = None
    label_offset: int = 0


@dataclass(frozen=True)
class DropOptions(LabelOptions):
    """What `budget_drop` is measured with."""

    # The user's functions.
    metric: Any = None
    postprocess: Any = None

    def check(self, budget_drop: float | None) -> None:
        for key, value in vars(self).items():
            if value != getattr(DropOptions, key) and value and budget_drop is None:
                raise InputError(f"Only budget_drop uses {key}.\nSet that, or leave {key} out.")
        for key in ("metric", "postprocess"):
            if not (getattr(self, key) is None or callable(getattr(self, key))):
                raise InputError(f"{key} is no function.\nPass the function itself, not its name.")

    def task(self, facts: DataFacts) -> Task[Any]:
        return task_for(facts, self.postprocess, self.metric and {"metric": self.metric}, self)


def read_labelled(
    loader: Loader, source: Any, options: LabelOptions, role: str, limit: int | None = None
) -> tuple[Samples, DataFacts]:
    if not isinstance(source, str | os.PathLike):
        if options.labels or options.classes or options.label_offset:
            raise InputError(
                "labels, classes and label_offset are for data in files.\n"
                "Give (input, class index) pairs instead."
            )
        loader.limit = limit
        return read_samples(source, loader, role)
    data = DataOptions(
        evaluation=os.fspath(source),
        classes=options.classes,
        label_offset=options.label_offset,
        evaluation_labels=options.labels,
        max_evaluation=limit,
    )
    listed, facts = choose_split(data, loader, role)
    return loader.store_entries(listed, role=None if role == "evaluation" else role), facts
