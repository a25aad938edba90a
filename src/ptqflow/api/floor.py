"""The library's SQNR floor: it returns no model that measured below `min_sqnr_db`."""

from dataclasses import dataclass
from typing import Any

from ptqflow.core.goal import FLOOR_DB
from ptqflow.core.options import QuantizeOptions
from ptqflow.utils.errors import InputError

DEFAULT_CURE = (
    "Give more typical calibration data, try effort='best' or budget_sqnr_db, or lower min_sqnr_db."
)
REORDERED_ROWS_CURE = (
    "That output's rows are picked, as by TopK or NMS, and may only have changed places. Pass "
    "min_sqnr_db=None, and check the model with evaluate() on labelled data."
)


@dataclass(frozen=True)
class Floor:
    min_sqnr_db: float | None = FLOOR_DB

    @staticmethod
    def default_for(options: QuantizeOptions, summary: dict[str, Any]) -> "Floor":
        """A lower SQNR budget lowers the floor, and a budget that tuning met removes it."""
        if options.budget_sqnr_db is not None:
            return Floor(min(options.budget_sqnr_db, FLOOR_DB))
        return Floor(None if summary.get("tuning", {}).get("meets_budget") else FLOOR_DB)

    def check(self, summary: dict[str, Any], cure: str = DEFAULT_CURE) -> None:
        """Refuse a model below the floor. One made without samples has no SQNR, and passes."""
        measured = summary.get("check")
        if measured is None or self.min_sqnr_db is None or measured["sqnr_db"] >= self.min_sqnr_db:
            return
        if measured.get("follows_decision"):
            cure = REORDERED_ROWS_CURE
        changed = measured["changed_length"]
        lengths = f", of which {changed} changed an output's length" if changed else ""
        raise InputError(
            f"The quantized model has an SQNR of {measured['sqnr_db']:.2f} dB on "
            f"{measured['samples']} sample(s){lengths}, and min_sqnr_db is "
            f"{self.min_sqnr_db:g}.\n{cure}"
        )
