"""Evaluate a model and write its report outside the pipeline: for the library and the command."""

import logging
from pathlib import Path
from typing import Any

from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.evaluate import EvaluateOptions, compare_models, measure_speed
from ptqflow.evaluation.ranges import measure_overshoot
from ptqflow.evaluation.report import page
from ptqflow.evaluation.report.advice import Interface
from ptqflow.evaluation.report.findings import examine
from ptqflow.evaluation.report.times import measure_times
from ptqflow.quantizer.result import Quantized
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import write_bytes

log = logging.getLogger(__name__)


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"The report cannot be {path}.\nName a file that ends in .html.")


class Evaluation:
    """Measures a quantized model beside its float model. The results are in `figures`.

    `files` are the saved float and quantized models. `calibration` is None if the model was
    quantized without data.
    """

    def __init__(
        self,
        files: tuple[Path, Path],
        result: Quantized,
        calibration: Calibration | None,
        samples: Samples,
        task: Task[Any],
        options: EvaluateOptions,
    ) -> None:
        self._files, self._result, self._samples, self._facts = files, result, samples, task.facts
        reference = Reference(files[0], samples, task)
        self._comparison = compare_models(reference, *files, result.plan.target)
        speed = measure_speed(*files, samples, result.summary, options)
        self._overshoot = measure_overshoot(calibration, result.plan, samples, self._comparison)
        self.figures = self._comparison.figures | speed | self._overshoot.figures

    def write_report(
        self,
        path: Path,
        model_name: str,
        calibrate: CalibrateOptions,
        quantize: QuantizeOptions,
        interface: Interface,
    ) -> None:
        """Write the HTML report. It profiles the model `files`, so they must still exist."""
        result, plan, samples = self._result, self._result.plan, self._samples
        rescaled = Calibration(result.float_model, result.planned.statistics, plan.rescales)
        findings = examine(
            self._comparison, samples, self._facts, rescaled, plan, result.summary, self._overshoot
        )
        parameters = {"model.path": model_name, "target": plan.target}
        for section, options in (("calibrate", calibrate), ("quantize", quantize)):
            parameters |= {f"{section}.{key}": value for key, value in vars(options).items()}
        times = measure_times(*self._files, samples)
        html = page.render(findings, times, self.figures, parameters, interface)
        write_bytes(path, html.encode())
        log.info("Wrote %s.", path)
