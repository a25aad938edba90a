"""Refuse to ship a model that lost too much."""

import math
from typing import Any

from ptqflow.evaluation.runtimes import describe_runtime, gap_db, timed_out
from ptqflow.evaluation.verify import not_finite, worst_output
from ptqflow.export.options import ExportOptions
from ptqflow.tasks.metrics import CUSTOM, Score, judged_score
from ptqflow.utils.errors import InputError


class DropError(InputError):
    """The task's metric is worse by more than the limit."""


def check_gate(
    figures: dict[str, Any],
    options: ExportOptions,
    names: tuple[str, str] = ("export.max_drop", "export.min_sqnr_db"),
) -> None:
    """`names` are what the user calls the two limits."""
    check_finite(figures)
    check_runtime(figures, options.max_runtime_gap_db)
    check_drop(figures, options.max_drop, names[0])
    if not labels_decide(figures):
        check_floor(figures, options.min_sqnr_db, names[1])


def labels_decide(figures: dict[str, Any]) -> bool:
    """Whether a ruined model would show a drop."""
    score = judged_score(figures)
    is_blind = figures.get("near_chance") or figures.get("has_unscored_outputs")
    return score is not None and score.metric.shows_ruin and not is_blind


def check_finite(figures: dict[str, Any]) -> None:
    if count := figures.get("non_finite"):
        raise not_finite(f"{count} of {figures['samples']} evaluation samples")


def check_runtime(figures: dict[str, Any], limit: float | None) -> None:
    runtime = figures.get("runtime")
    if limit is None or runtime is None:
        return
    if timed_out(runtime):
        raise InputError(
            f"{runtime['name']} gave no result in time, so this model was not exported.\n"
            "Raise evaluate.runtime_seconds, or set evaluate.runtime to simulation."
        )
    if "refusal" in runtime or gap_db(runtime) > limit:
        raise InputError(
            f"{describe_runtime(runtime)} So this model was not exported.\n"
            "`ptqflow inspect --target` names the operators that it lacks. Keep a node float with "
            "quantize.exclude, or set export.max_runtime_gap_db to null."
        )


def check_drop(figures: dict[str, Any], limit: float | None, setting: str) -> None:
    score = judged_score(figures)
    if score is None or limit is None or score.loss <= limit:
        return
    metric = score.metric
    title = "The metric" if metric.title == CUSTOM.title else metric.title
    cause = (
        f"{title} {'rose' if metric.lower_is_better else 'fell'} by {metric.amount(score.loss)}, "
        f"from {score.of_float:.4g} to {score.quantized:.4g}, and {setting} is {limit:g}"
    )
    certainty = _certainty(score, limit, figures.get("samples", 0))
    raise DropError(_refusal(cause, "budget_drop", certainty))


def _certainty(score: Score, limit: float, samples: int) -> str:
    if score.loss_interval is None:
        return ""
    low, high = score.loss_interval
    interval = f"95% interval {low:.3g} to {high:.3g}"
    if low > limit:
        return f" The loss is clearly over the limit ({interval})."
    # An interval narrows with the root of the number of samples.
    line, what = (limit, "from the limit") if low > 0 or score.loss <= 0 else (0, "from none")
    needed = samples * ((score.loss - low) / (score.loss - line)) ** 2
    step = 10 ** max(math.floor(math.log10(max(needed, 1))) - 1, 0)
    start = "The loss is real, but" if low > 0 else "It may be chance:"
    return (
        f" {start} {samples} samples are too few to tell it {what} ({interval}). "
        f"That would take about {math.floor(needed / step + 1) * step:,}."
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
    message = _refusal(f"{cause}, and {setting} is {floor:g}", "budget_sqnr_db")
    if judged_score(figures) is None:
        # A detector's score may only have moved to the next anchor, which changes no box.
        message += " With labels, the task's metric decides instead."
    raise InputError(message)


def _refusal(cause: str, budget: str, remark: str = "") -> str:
    return (
        f"{cause}: this model was not exported.{remark}\n"
        f"Try quantize.effort=best, set quantize.{budget} to tune toward the limit, or "
        "relax the limit."
    )
