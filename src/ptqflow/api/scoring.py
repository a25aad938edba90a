"""Evaluate a module's quantized model beside its float one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.api.labelled import LabelOptions
from ptqflow.api.reporting import Made, Wanted, check_report, evaluate
from ptqflow.data.samples import Samples
from ptqflow.evaluation.evaluate import EvaluateOptions
from ptqflow.graph.files import save_model
from ptqflow.tasks.task import Task
from ptqflow.utils.options import Count
from ptqflow.utils.temporary import temporary_folder

Metric = Callable[[list[Any], list[Any]], float]
Metrics = Metric | Mapping[str, Metric] | None


@dataclass(frozen=True)
class ScoringOptions(LabelOptions):
    limit: Count | None = None
    experiment: str | None = None
    report: str | None = None

    def check(self) -> None:
        if self.report:
            check_report(Path(self.report).expanduser())


def score(
    original: ir.Model,
    source: Path | None,
    made: Made,
    samples: Samples,
    task: Task[Any],
    options: tuple[ScoringOptions, EvaluateOptions],
) -> dict[str, Any]:
    scoring, timing = options
    wanted = None
    if scoring.report:
        wanted = Wanted(
            Path(scoring.report).expanduser(), source.name if source else "model", "python"
        )
    with temporary_folder() as folder:
        paths = folder / "float.onnx", folder / "quantized.onnx"
        for model, path in zip((original, made.result.model), paths, strict=True):
            save_model(model, path)
        figures = evaluate(paths, made, samples, task, timing, wanted)
    if scoring.experiment:
        # Importing the library must not load MLflow.
        from ptqflow.workflow.tracking.tracker import log_figures

        log_figures(scoring.experiment, figures, made.result.summary)
    return figures
