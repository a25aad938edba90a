"""Rescale the float model's channels, and measure every activation."""

from pathlib import Path

from ptqflow.calibration import collect
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.data.samples import Samples
from ptqflow.graph.files import load_model
from ptqflow.workflow.stages import stage


@stage("calibrate")
def main(calibrate: CalibrateOptions, prepared: Path, out: Path) -> None:
    model, samples = load_model(prepared / "model.onnx"), Samples.open(prepared / "calibration")
    collect.calibrate(model, samples, calibrate).save(out)


if __name__ == "__main__":
    main()
