"""The settings of the quantize stage."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ptqflow.base.options import Between, Count
from ptqflow.numerics.grid import IntegerType
from ptqflow.numerics.ranges import Method


@dataclass(frozen=True)
class QuantizeOptions:
    effort: Literal["fast", "standard", "best"] = "standard"
    method: Method = "mse"
    percentile: Annotated[float, Between(51, 100)] = 99.999
    mode: Literal["auto", "static", "dynamic"] = "auto"
    per_channel: bool = True
    activation_dtype: Literal["auto"] | IntegerType = "auto"
    activation_symmetric: bool = False
    weight_dtype: IntegerType = "int8"
    weight_symmetric: bool = True
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    rounding: Literal["compensated", "nearest"] = "compensated"
    bias_correction: bool = True
    refine_samples: Count = 256
    sensitivity: bool = False
    budget_drop: float | None = None
    budget_sqnr_db: float | None = None
    tuning_share: Annotated[float, Between(0.01, 0.99)] = 0.25
    tuning_seed: Annotated[int, Between(0)] = 0
    max_trials: Count = 24
    max_seconds: Annotated[float, Between(0)] | None = None

    @property
    def has_budget(self) -> bool:
        return self.budget_drop is not None or self.budget_sqnr_db is not None

    @property
    def uses_tuning_data(self) -> bool:
        return self.has_budget or self.effort == "best"
