"""Check the accuracy gate, and bundle the evaluated model."""

from pathlib import Path

from ptqflow.base.files import read_json
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.data.splits import DataFacts
from ptqflow.export import bundle, horizon, tensorrt
from ptqflow.export.gate import check_gate
from ptqflow.export.options import ExportOptions
from ptqflow.graph.files import locate_model
from ptqflow.planning.options import QuantizeOptions
from ptqflow.workflow.config import ModelOptions
from ptqflow.workflow.stages import stage


@stage("export")
def main(
    model: ModelOptions,
    quantize: QuantizeOptions,
    export: ExportOptions,
    prepared: Path,
    calibrated: Path,
    quantized: Path,
    report: Path,
    out: Path,
) -> None:
    evaluation = read_json(report / "evaluation.json")
    check_gate(evaluation["metrics"], export)
    facts, samples = DataFacts.load(prepared), Samples.open(prepared / "calibration")
    bundle.write_model(out, quantized / "model.onnx", samples, export, evaluation)
    if export.tensorrt_tables:
        measured = tensorrt.with_ranges(Calibration.load(calibrated), quantize)
        tensorrt.write_tables(out / "tensorrt", measured, export.tensorrt_version)
    if export.horizon:
        original = locate_model(model.path)
        horizon.write_horizon(
            out / "horizon", original, samples, facts.recipe, export.horizon_march
        )
    bundle.write_description(out, facts, export, evaluation)


if __name__ == "__main__":
    main()
