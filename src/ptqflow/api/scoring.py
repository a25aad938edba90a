"""Evaluate a module's quantized model beside its float one, on any data source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ptqflow.api.labelled import LabelOptions, read_labelled
from ptqflow.base.options import Count
from ptqflow.base.temporary import temporary_folder
from ptqflow.data.reader import ReadOptions
from ptqflow.engine import Quantized
from ptqflow.evaluation.choose import task_for
from ptqflow.evaluation.report import EvaluateOptions, measure_accuracy, measure_speed
from ptqflow.graph.files import save_model

Metric = Callable[[list[Any], list[Any]], float]
Metrics = Metric | Mapping[str, Metric] | None


@dataclass(frozen=True)
class ScoringOptions(LabelOptions):
    limit: Count | None = None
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
    samples, facts = read_labelled(original, source, reading, scoring, "evaluation", scoring.limit)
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
