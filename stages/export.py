"""Check the accuracy gate, and bundle the evaluated model."""

from pathlib import Path

from ptqflow.base.files import read_json
from ptqflow.data.splits import DataFacts
from ptqflow.export.bundle import write_bundle
from ptqflow.export.gate import ExportOptions, check_gate
from ptqflow.workflow.stages import stage


@stage("export")
def main(export: ExportOptions, prepared: Path, quantized: Path, report: Path, out: Path) -> None:
    evaluation = read_json(report / "evaluation.json")
    check_gate(evaluation["metrics"], export)
    evaluation["parameters"] |= {f"export.{key}": value for key, value in vars(export).items()}
    write_bundle(out, quantized / "model.onnx", DataFacts.load(prepared), evaluation)


if __name__ == "__main__":
    main()
