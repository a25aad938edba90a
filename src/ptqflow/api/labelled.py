"""Read a data source with its labels, and choose the task that scores it."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ptqflow.base.errors import InputError
from ptqflow.data.checks import without_nan
from ptqflow.data.reader import ReadOptions, read_samples
from ptqflow.data.samples import Samples
from ptqflow.data.splits import DataFacts, DataOptions, choose_entries
from ptqflow.evaluation.choose import task_for
from ptqflow.evaluation.task import Task
from ptqflow.graph.feeding import fed_ports
from ptqflow.runtime.observe import float_runner


@dataclass(frozen=True)
class LabelOptions:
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
            if value and budget_drop is None:
                raise InputError(f"Only budget_drop uses {key}.\nSet that, or leave {key} out.")
        for key in ("metric", "postprocess"):
            if not (getattr(self, key) is None or callable(getattr(self, key))):
                raise InputError(f"{key} is no function.\nPass the function itself, not its name.")

    def task(self, facts: DataFacts) -> Task:
        return task_for(facts, self.postprocess, self.metric and {"metric": self.metric})


def read_labelled(
    model: ir.Model,
    source: Any,
    reading: ReadOptions,
    options: LabelOptions,
    role: str,
    limit: int | None = None,
) -> tuple[Samples, DataFacts]:
    ports, run = fed_ports(model), float_runner(model)
    if not isinstance(source, str | os.PathLike):
        if options.labels or options.classes or options.label_offset:
            raise InputError(
                "labels, classes and label_offset are for data in files.\n"
                "Give (input, class index) pairs instead."
            )
        return read_samples(ports, source, reading, role, limit, run), DataFacts()
    path, loader = os.fspath(source), reading.loader(ports, run=run)
    data = DataOptions(path, path, classes=options.classes, label_offset=options.label_offset)
    data = dataclasses.replace(
        data,
        calibration_labels="none",
        max_calibration=None,
        evaluation_labels=options.labels,
        max_evaluation=limit,
    )
    listed, facts = choose_entries(data, loader)
    samples = loader.store_entries(listed["evaluation"])
    return samples if role == "evaluation" else without_nan(samples, role), facts
