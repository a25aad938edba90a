"""Evaluate a module's quantized model beside its float one, on any data source."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ptqflow.base.errors import InputError
from ptqflow.base.options import Count
from ptqflow.base.temporary import temporary_folder
from ptqflow.data.reader import ReadOptions, read_samples
from ptqflow.data.samples import Samples
from ptqflow.data.splits import DataFacts, DataOptions, choose_entries
from ptqflow.engine import Quantized
from ptqflow.evaluation.choose import task_for
from ptqflow.evaluation.report import EvaluateOptions, measure_accuracy, measure_speed
from ptqflow.graph.files import save_model
from ptqflow.graph.signature import inputs_of

Metric = Callable[[list[Any], list[Any]], float]
Metrics = Metric | Mapping[str, Metric] | None


@dataclass(frozen=True)
class ScoringOptions:
    limit: Count | None = None
    labels: str | None = None
    classes: str | None = None
    label_offset: int = 0
    experiment: str | None = None


def score(
    original: ir.Model,
    result: Quantized,
    source: Any,
    postprocess: Callable[..., Any] | None,
    metrics: Metrics,
    options: tuple[ReadOptions, ScoringOptions, EvaluateOptions],
) -> dict[str, Any]:
    reading, scoring, timing = options
    samples, facts = _read(original, source, reading, scoring)
    named = metrics if metrics is None or isinstance(metrics, Mapping) else {"metric": metrics}
    task = task_for(facts, postprocess, named)
    with temporary_folder() as folder:
        paths = folder / "float.onnx", folder / "quantized.onnx"
        for model, path in zip((original, result.model), paths, strict=True):
            save_model(model, path)
        figures = measure_accuracy(*paths, samples, task, result.plan.target)
        figures |= measure_speed(*paths, samples, result.summary, timing)
    if scoring.experiment:
        # Importing the library must not load MLflow.
        from ptqflow.workflow.tracking import log_figures

        log_figures(scoring.experiment, figures, result.summary)
    return figures


def _read(
    model: ir.Model, source: Any, reading: ReadOptions, options: ScoringOptions
) -> tuple[Samples, DataFacts]:
    ports = inputs_of(model)
    if not isinstance(source, str | os.PathLike):
        if options.labels or options.classes or options.label_offset:
            raise InputError(
                "labels, classes and label_offset are for data in files.\n"
                "Give (input, class index) pairs instead."
            )
        return read_samples(ports, source, reading, "evaluation", options.limit), DataFacts()
    path, loader = os.fspath(source), reading.loader(ports)
    data = DataOptions(path, path, classes=options.classes, label_offset=options.label_offset)
    data = dataclasses.replace(
        data,
        calibration_labels="none",
        max_calibration=None,
        evaluation_labels=options.labels,
        max_evaluation=options.limit,
    )
    listed, facts = choose_entries(data, loader)
    return loader.store_entries(listed["evaluation"]), facts
