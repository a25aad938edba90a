"""Refuse to ship a model that lost too much."""

from typing import Any

from ptqflow.base.errors import InputError
from ptqflow.evaluation.report import task_metric
from ptqflow.evaluation.runtimes import describe_runtime, gap_db
from ptqflow.evaluation.verify import not_finite, worst_output
from ptqflow.export.options import ExportOptions

METRICS = {"top1": "Top-1", "map": "mAP", "metric": "The metric"}


def check_gate(figures: dict[str, Any], options: ExportOptions) -> None:
    check_finite(figures)
    check_runtime(figures, options.max_runtime_gap_db)
    check_drop(figures, options.max_drop, "export.max_drop")
    if not labels_decide(figures):
        check_floor(figures, options.min_sqnr_db, "export.min_sqnr_db")


def labels_decide(figures: dict[str, Any]) -> bool:
    """Whether a ruined model would show a drop. The user's own metric may be on any scale."""
    return task_metric(figures) in ("top1", "map") and not figures.get("near_chance")


def check_finite(figures: dict[str, Any]) -> None:
    if count := figures.get("non_finite"):
        raise not_finite(f"{count} of {figures['samples']} evaluation samples")


def check_runtime(figures: dict[str, Any], limit: float | None) -> None:
    runtime = figures.get("runtime", {})
    if limit is not None and ("refusal" in runtime or gap_db(runtime) > limit):
        raise InputError(
            f"{describe_runtime(runtime)} So this model was not exported.\n"
            "`ptqflow inspect --target` names the operators that it lacks. Keep a node float with "
            "quantize.exclude, or set export.max_runtime_gap_db to null."
        )


def check_drop(figures: dict[str, Any], limit: float | None, setting: str) -> None:
    key = task_metric(figures)
    if key is not None and limit is not None and (drop := -figures[f"{key}_change"]) > limit:
        raise _refusal(
            f"{METRICS[key]} fell by {drop:.4g} points, from {figures[f'float_{key}']:.4g} to "
            f"{figures[key]:.4g}, and {setting} is {limit:g}",
            "budget_drop",
        )


def check_floor(figures: dict[str, Any], floor: float | None, setting: str) -> None:
    if floor is None or figures["sqnr_db"] >= floor:
        return
    cause = f"For {worst_output(figures)} the SQNR is {figures['sqnr_db']:.1f} dB"
    if changed := figures.get("changed_length"):
        cause += f", with another length on {changed} of {figures['samples']} samples"
    if figures.get("near_chance"):
        cause = (
            "On these labels the float model is near chance, or near the share of the "
            f"commonest label, so the SQNR is checked too. {cause}"
        )
    raise _refusal(f"{cause}, and {setting} is {floor:g}", "budget_sqnr_db")


def _refusal(cause: str, budget: str) -> InputError:
    return InputError(
        f"{cause}: this model was not exported.\n"
        f"Try quantize.effort=best, set quantize.{budget} to tune toward the limit, or "
        "relax the limit."
    )
