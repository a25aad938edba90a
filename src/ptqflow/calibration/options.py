"""The settings of the calibrate stage."""

from dataclasses import dataclass

from ptqflow.calibration.rescaling.options import RescaleOptions


@dataclass(frozen=True)
class CalibrateOptions(RescaleOptions):
    providers: tuple[str, ...] = ("auto",)
