"""Score and time the quantized model beside the user's own float model."""

from pathlib import Path

from ptqflow.base.files import read_json, write_json
from ptqflow.data.samples import Samples
from ptqflow.data.splits import DataFacts, open_tuning
from ptqflow.evaluation import report
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.choose import TaskOptions, choose_task
from ptqflow.graph.files import locate_model
from ptqflow.planning.options import QuantizeOptions
from ptqflow.report import page
from ptqflow.workflow import machine
from ptqflow.workflow.config import ModelOptions
from ptqflow.workflow.provenance import provenance
from ptqflow.workflow.stages import stage
from ptqflow.workflow.store import RECORD, baseline


@stage("evaluate")
def main(
    model: ModelOptions,
    quantize: QuantizeOptions,
    task: TaskOptions,
    evaluate: report.EvaluateOptions,
    prepared: Path,
    calibrated: Path,
    quantized: Path,
    out: Path,
) -> None:
    models = locate_model(model.path), quantized / "model.onnx"
    made, summary = provenance(out / RECORD, *models), read_json(quantized / "summary.json")
    facts, samples = DataFacts.load(prepared), Samples.open(prepared / "evaluation")
    tuning = open_tuning(prepared, quantize.tuning_share, quantize.tuning_seed)
    outputs, tuning_outputs = (baseline(models[0], prepared, split) for split in (samples, tuning))
    with machine.working():
        scoring, target = choose_task(task, facts), summary["target"]
        result = report.compare_models(Reference(outputs, samples, scoring), *models, target)
        tuned = Reference(tuning_outputs, tuning, scoring if evaluate.score == "metric" else None)
        figures = result.figures | report.score_on_tuning(tuned, models[1], target, evaluate)
        findings = page.gather(result, samples, facts, calibrated, quantized)
    with machine.alone():
        figures |= report.measure_speed(*models, samples, summary, evaluate)
    # The export reads this file, so it holds no timing.
    write_json(out / "evaluation.json", made | {"metrics": result.figures})
    write_json(out / "metrics.json", figures)
    page.write_samples(out, result, samples)
    page.write_page(out, findings, figures, made["parameters"])


if __name__ == "__main__":
    main()
