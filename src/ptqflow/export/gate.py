"""Refuse to ship a model that lost too much."""

from typing import Any

from ptqflow.base.errors import InputError
from ptqflow.evaluation.report import task_metric
from ptqflow.export.options import ExportOptions

METRICS = {"top1": "Top-1", "map": "mAP", "metric": "The metric"}


def check_gate(figures: dict[str, Any], options: ExportOptions) -> None:
    key = task_metric(figures)
    if key is not None:
        drop = -figures[f"{key}_change"]
        if options.max_drop is not None and drop > options.max_drop:
            raise _refusal(
                f"{METRICS[key]} fell by {drop:.4g} points, from {figures[f'float_{key}']:.4g} to "
                f"{figures[key]:.4g}, and export.max_drop is {options.max_drop:g}",
                "budget_drop",
            )
    # The user's own metric may be on any scale, so `max_drop` alone could let anything through.
    floor = options.min_sqnr_db if key in (None, "metric") else None
    if floor is not None and figures["sqnr_db"] < floor:
        raise _refusal(
            f"The output SQNR is {figures['sqnr_db']:.1f} dB, and export.min_sqnr_db is {floor:g}",
            "budget_sqnr_db",
        )


def _refusal(cause: str, budget: str) -> InputError:
    return InputError(
        f"{cause}: this model was not exported.\n"
        f"Try quantize.effort=best, set quantize.{budget} to tune toward the limit, or "
        "relax the limit."
    )
