"""Decode, resize and split the data, and normalize the float model's graph."""

from pathlib import Path

from ptqflow import stages


@stages.stage("preprocess")
def main(
    model: stages.Section, data: stages.Section, preprocess: stages.Section, out: Path
) -> None:
    stages.preprocess(model, data, preprocess, out)


if __name__ == "__main__":
    main()
