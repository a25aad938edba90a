"""Score and time the quantized model against your float model."""

from pathlib import Path

from ptqflow import stages


@stages.stage("evaluate")
def main(
    model: stages.Section,
    quantize: stages.Section,
    task: stages.Section,
    evaluate: stages.Section,
    prepared: Path,
    calibrated: Path,
    quantized: Path,
    out: Path,
) -> None:
    stages.evaluate(model, quantize, task, evaluate, prepared, calibrated, quantized, out)


if __name__ == "__main__":
    main()
