"""Rescale the float model's channels, and collect statistics of every activation."""

from pathlib import Path

from ptqflow import stages


@stages.stage("calibrate")
def main(calibrate: stages.Section, prepared: Path, out: Path) -> None:
    stages.calibrate(calibrate, prepared, out)


if __name__ == "__main__":
    main()
