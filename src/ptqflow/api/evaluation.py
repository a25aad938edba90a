"""Evaluate a model and write its report outside the pipeline: for the library and the command."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.evaluate import (
    EvaluateOptions,
    compare_models,
    judged_samples,
    measure_speed,
    whole_summary,
)
from ptqflow.evaluation.pipeline import graph_samples, graphs_of, judged_pair
from ptqflow.evaluation.ranges import measure_overshoot
from ptqflow.evaluation.report.advice import Interface
from ptqflow.evaluation.report.page import GraphReport, Report, fill_verdict
from ptqflow.evaluation.verdict import Verdict
from ptqflow.folders.folder import ModelFolder
from ptqflow.folders.source import FloatModel
from ptqflow.graph.files import save_model
from ptqflow.quantizer.result import Quantized
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import write_bytes
from ptqflow.utils.progress import expect_samples
from ptqflow.utils.temporary import temporary_folder

log = logging.getLogger(__name__)


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"The report cannot be {path}.\nName a file that ends in .html.")


@contextlib.contextmanager
def drafts(
    model: FloatModel, results: Mapping[str, Quantized], is_as_stored: bool
) -> Iterator[tuple[Path | ModelFolder, dict[str, Path]]]:
    """Yield the float model and each quantized graph on disk, where an `Evaluation` reads them."""
    with temporary_folder() as scratch:
        original = model.folder or (model.path if is_as_stored else None)
        if original is None:
            save_model(model.entry, original := scratch / "float.onnx")
        files = {name: scratch / f"{name}.onnx" for name in results}
        for name, result in results.items():
            save_model(result.model, files[name])
        yield original, files


class Evaluation:
    """Measures a quantized model beside its float model. The results are in `figures`.

    `quantized` has each graph's saved file. A single model's one graph is named "model". A
    calibration is None if the model was quantized without data.
    """

    def __init__(
        self,
        original: Path | ModelFolder,
        quantized: Mapping[str, Path],
        results: Mapping[str, Quantized],
        calibrations: Mapping[str, Calibration | None],
        samples: Samples,
        task: Task[Any],
        options: EvaluateOptions,
    ) -> None:
        self._models = models = judged_pair(original, quantized)
        self._results, self._facts = results, task.facts
        summary = whole_summary({name: result.summary for name, result in results.items()})
        samples, self._target = judged_samples(models[0], samples, options), summary["target"]
        expect_samples("evaluation", len(samples))
        reference = Reference(models[0], samples, task)
        self._comparison = compare_models(reference, *models, self._target)
        # The samples are the inputs of the first graph only.
        entry = next(iter(graphs_of(models[0])))
        plan = results[entry].plan
        self._overshoot = measure_overshoot(calibrations[entry], plan, self._comparison)
        speed = measure_speed(*models, samples, summary, options)
        self.figures = self._comparison.figures | speed | self._overshoot.figures

    def write_report(
        self,
        path: Path,
        model: Path | None,
        sections: dict[str, Any],
        verdict: Verdict,
        interface: Interface,
    ) -> None:
        """Write the HTML report. This times the models again, so the files must still exist.

        `sections` maps a section of params.yaml, such as "quantize", to the options that were used.
        """
        graphs = {}
        for name, samples in graph_samples(self._models[0], self._comparison.samples).items():
            result, plan = self._results[name], self._results[name].plan
            rescaled = Calibration(result.float_model, result.planned.statistics, plan.rescales)
            graphs[name] = GraphReport(rescaled, plan, result.summary, samples)
        report = Report(self._comparison, self._facts, graphs, self._overshoot)
        parameters = {"model.path": model or "model", "target": self._target}
        for section, options in sections.items():
            parameters |= {f"{section}.{key}": value for key, value in vars(options).items()}
        page = report.render(report.profile(*self._models), self.figures, parameters, interface)
        write_bytes(path, fill_verdict(page, verdict))
        log.info("Wrote %s.", path)
