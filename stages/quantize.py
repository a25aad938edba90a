"""Choose each node's precision, fit scales and weights, and write the quantized model."""

from pathlib import Path

from ptqflow import stages


@stages.stage("quantize")
def main(
    target: str,
    quantize: stages.Section,
    task: stages.Section,
    prepared: Path,
    calibrated: Path,
    out: Path,
) -> None:
    stages.quantize(target, quantize, task, prepared, calibrated, out)


if __name__ == "__main__":
    main()
