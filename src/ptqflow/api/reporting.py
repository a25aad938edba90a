"""An evaluation and its report outside the pipeline: for the command, and for the library."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.evaluate import (
    EvaluateOptions,
    Figures,
    compare_models,
    measure_speed,
    rounded,
)
from ptqflow.evaluation.report import page
from ptqflow.evaluation.report.advice import Spelling
from ptqflow.evaluation.report.times import measure_times
from ptqflow.quantizer.main import Quantized
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import scratch_beside

log = logging.getLogger(__name__)


class Made(NamedTuple):
    result: Quantized
    # None if it was quantized without data.
    calibration: Calibration | None
    quantize: QuantizeOptions
    calibrate: CalibrateOptions


class Wanted(NamedTuple):
    """A report."""

    path: Path
    model_name: str
    spelling: Spelling


def check_report(path: Path) -> None:
    """Before the work, so that none is lost."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"The report cannot be {path}.\nName a file that ends in .html.")


def evaluate(
    models: tuple[Path, Path],
    made: Made,
    samples: Samples,
    task: Task[Any],
    options: EvaluateOptions,
    wanted: Wanted | None,
    judge: Callable[[Figures], None] = lambda _: None,
) -> Figures:
    """`judge` sees the figures before any report is written, and may raise."""
    result, plan = made.result, made.result.plan
    comparison = compare_models(Reference(models[0], samples, task), *models, plan.target)
    figures = comparison.figures | measure_speed(*models, samples, result.summary, options)
    if wanted is None:
        if made.calibration:
            figures |= rounded(
                page.overshoot_of(comparison, samples, made.calibration, plan).figures
            )
        judge(figures)
        return figures
    planned = Calibration(result.float_model, result.planned.statistics, plan.rescales)
    findings = page.examine(comparison, samples, task.facts, (made.calibration, planned), plan)
    figures |= findings["ranges"]
    judge(figures)
    findings |= {"summary": result.summary, "times": measure_times(*models, samples)}
    parameters = {"model.path": wanted.model_name, "target": plan.target}
    for section in ("quantize", "calibrate"):
        parameters |= {
            f"{section}.{key}": value for key, value in vars(getattr(made, section)).items()
        }
    with scratch_beside(wanted.path) as scratch:
        draft = scratch / wanted.path.name
        page.render(draft, findings, figures, parameters, wanted.spelling)
        draft.replace(wanted.path)
    log.info("Wrote %s.", wanted.path)
    return figures
