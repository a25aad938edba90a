"""The library hands out no model that measured under the SQNR floor."""

from dataclasses import dataclass
from typing import Any

from ptqflow.core.options import QuantizeOptions
from ptqflow.evaluation.fidelity import FLOOR_DB
from ptqflow.utils.errors import InputError

CURE = (
    "Give more typical calibration data, try effort='best' or budget_sqnr_db, or lower min_sqnr_db."
)
ROWS_CURE = (
    "That output's rows are picked, as by TopK or NMS, and may only have changed places. Pass "
    "min_sqnr_db=None, and judge the model with evaluate() on labels."
)


@dataclass(frozen=True)
class Floor:
    min_sqnr_db: float | None = FLOOR_DB

    @staticmethod
    def default_for(options: QuantizeOptions, summary: dict[str, Any]) -> "Floor":
        """An accuracy budget says itself what is good enough."""
        if options.budget_sqnr_db is not None:
            return Floor(min(options.budget_sqnr_db, FLOOR_DB))
        return Floor(None if summary.get("tuning", {}).get("meets_budget") else FLOOR_DB)

    def check(self, summary: dict[str, Any], cure: str = CURE) -> None:
        """A model that was made without samples has no figure to check."""
        seen = summary.get("check")
        if seen is None or self.min_sqnr_db is None or seen["sqnr_db"] >= self.min_sqnr_db:
            return
        if seen.get("follows_decision"):
            cure = ROWS_CURE
        changed = seen["changed_length"]
        lengths = f", of which {changed} changed an output's length" if changed else ""
        raise InputError(
            f"The quantized model has an SQNR of {seen['sqnr_db']:.2f} dB on {seen['samples']} "
            f"sample(s){lengths}, and min_sqnr_db is {self.min_sqnr_db:g}.\n{cure}"
        )
