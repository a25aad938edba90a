"""Check the accuracy gate, and bundle the evaluated model."""

from pathlib import Path

from ptqflow import stages


@stages.stage("export")
def main(
    model: stages.Section,
    quantize: stages.Section,
    export: stages.Section,
    prepared: Path,
    calibrated: Path,
    quantized: Path,
    report: Path,
    out: Path,
) -> None:
    stages.export(model, quantize, export, prepared, calibrated, quantized, report, out)


if __name__ == "__main__":
    main()
