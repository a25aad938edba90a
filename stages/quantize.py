"""Plan each node's precision, fit grids and weights, and write the quantized model."""

from pathlib import Path

from ptqflow import engine
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.data.splits import DataFacts
from ptqflow.evaluation.choose import TaskOptions, choose_task
from ptqflow.planning.options import QuantizeOptions
from ptqflow.workflow.stages import stage


@stage("quantize")
def main(
    target: str,
    quantize: QuantizeOptions,
    task: TaskOptions,
    prepared: Path,
    calibrated: Path,
    out: Path,
) -> None:
    calibration, samples = Calibration.load(calibrated), Samples.open(prepared / "calibration")
    tuning = Samples.open(prepared / "tuning") if (prepared / "tuning").exists() else None
    scoring = choose_task(task, DataFacts.load(prepared))
    engine.quantize_calibrated(calibration, samples, tuning, target, quantize, scoring).save(out)


if __name__ == "__main__":
    main()
