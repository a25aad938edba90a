"""The settings of the calibrate stage."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ptqflow.utils.options import Between


@dataclass(frozen=True)
class RescaleOptions:
    equalize: Literal["auto", "weights", "none"] = "auto"
    smooth: Literal["auto", "always", "none"] = "auto"
    smooth_alpha: Annotated[float, Between(0, 1)] | None = None


@dataclass(frozen=True)
class CalibrateOptions(RescaleOptions):
    providers: tuple[str, ...] = ("auto",)
