"""Score and time the quantized model beside the user's own float model."""

from pathlib import Path

from ptqflow.base.files import read_json, write_json
from ptqflow.data.samples import Samples
from ptqflow.data.splits import DataFacts
from ptqflow.evaluation.choose import TaskOptions, choose_task
from ptqflow.evaluation.report import EvaluateOptions, measure_accuracy, measure_speed
from ptqflow.graph.files import locate_model
from ptqflow.workflow.config import ModelOptions
from ptqflow.workflow.provenance import provenance
from ptqflow.workflow.stages import RECORD, stage


@stage("evaluate")
def main(
    model: ModelOptions,
    task: TaskOptions,
    evaluate: EvaluateOptions,
    prepared: Path,
    quantized: Path,
    out: Path,
) -> None:
    models = locate_model(model.path), quantized / "model.onnx"
    samples, summary = Samples.open(prepared / "evaluation"), read_json(quantized / "summary.json")
    made = provenance(out / RECORD, *models)
    accuracy = measure_accuracy(
        *models, samples, choose_task(task, DataFacts.load(prepared)), summary["target"]
    )
    speed = measure_speed(*models, samples, summary, evaluate)
    # The export reads this file, so it holds no timing.
    write_json(out / "evaluation.json", made | {"metrics": accuracy})
    write_json(out / "metrics.json", accuracy | speed)


if __name__ == "__main__":
    main()
