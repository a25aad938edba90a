"""The settings of the calibrate stage."""

from dataclasses import dataclass

from ptqflow.rescaling.options import RescaleOptions


@dataclass(frozen=True)
class CalibrateOptions(RescaleOptions):
    providers: tuple[str, ...] = ("auto",)
