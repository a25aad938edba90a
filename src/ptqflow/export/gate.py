"""The export gate: refuse to ship a model that lost too much accuracy."""

import math

from ptqflow.evaluation.accuracy import Figures
from ptqflow.evaluation.runtimes import describe_runtime, disagrees, timed_out
from ptqflow.evaluation.verify import name_worst_output, non_finite_error
from ptqflow.export.options import ExportOptions
from ptqflow.tasks.metrics import CUSTOM, Score, main_score
from ptqflow.utils.errors import InputError


class DropError(InputError):
    """The task's metric is worse by more than the limit."""


def check_gate(
    figures: Figures,
    options: ExportOptions,
    names: tuple[str, str] = ("export.max_drop", "export.min_sqnr_db"),
) -> None:
    """Raise InputError unless the model may ship. Messages call the two limits by `names`."""
    if count := figures.get("non_finite"):
        cure = "Add such samples to the calibration data, and quantize again."
        raise non_finite_error(f"{count} of {figures['samples']} evaluation samples", cure)
    check_runtime(figures, options.max_runtime_gap_db)
    score = main_score(figures)
    # With `not <=`, a loss of NaN is refused too.
    if score and options.max_drop is not None and not score.loss <= options.max_drop:
        raise _drop_error(score, options.max_drop, names[0], figures.get("samples", 0))
    # Check the SQNR only if the task's metric could miss a broken model, as when the float model
    # scores near chance, or when the metric ignores some outputs.
    is_blind = figures.get("near_chance") or figures.get("has_unscored_outputs")
    if score is None or not score.metric.shows_ruin or is_blind:
        check_floor(figures, options.min_sqnr_db, names[1])


def check_runtime(figures: Figures, limit: float | None) -> None:
    runtime = figures.get("runtime")
    if limit is None or runtime is None:
        return
    if timed_out(runtime):
        raise InputError(
            f"{runtime['name']} gave no result in time, so this model was not exported.\n"
            "Raise evaluate.runtime_seconds, or set evaluate.runtime to simulation."
        )
    if disagrees(runtime, limit):
        raise InputError(
            f"{describe_runtime(runtime)} So this model was not exported.\n"
            "`ptqflow inspect --target` names the operators that it lacks. Keep a node float with "
            "quantize.exclude, or set export.max_runtime_gap_db to null."
        )


def _drop_error(score: Score, limit: float, setting: str, samples: int) -> DropError:
    metric = score.metric
    title = "The metric" if metric.title == CUSTOM.title else metric.title
    cause = (
        f"{title} {'rose' if metric.lower_is_better else 'fell'} by {metric.amount(score.loss)}, "
        f"from {score.of_float:.4g} to {score.quantized:.4g}, and {setting} is {limit:g}"
    )
    return DropError(_refusal(cause, "budget_drop", _certainty(score, limit, samples)))


def _certainty(score: Score, limit: float, samples: int) -> str:
    """Say whether the drop is significant, or else how many samples it would take to know."""
    if score.loss_interval is None:
        return ""
    low, high = score.loss_interval
    interval = f"95% interval {low:.3g} to {high:.3g}"
    if low > limit:
        return f" The loss is clearly over the limit ({interval})."
    opening = "The loss is real, but" if low > 0 else "It may be chance:"
    threshold, name = (limit, "the limit") if low > 0 or score.loss <= 0 else (0, "none")
    # An interval's width falls as 1 / sqrt(samples). Solve for `low` reaching the threshold.
    needed = samples * ((score.loss - low) / (score.loss - threshold)) ** 2
    # Round up to two significant digits.
    step = 10 ** max(math.floor(math.log10(max(needed, 1))) - 1, 0)
    return (
        f" {opening} {samples} samples are too few to tell it from {name} ({interval}). "
        f"That would take about {math.floor(needed / step + 1) * step:,}."
    )


def check_floor(figures: Figures, floor: float | None, setting: str) -> None:
    if floor is None or figures["sqnr_db"] >= floor:
        return
    cause = f"For {name_worst_output(figures)} the SQNR is {figures['sqnr_db']:.1f} dB"
    if changed := figures.get("changed_length"):
        cause += f", with a changed length on {changed} of {figures['samples']} samples"
    if figures.get("near_chance"):
        cause = f"The float model is near chance on these labels, so the SQNR counts too. {cause}"
    message = _refusal(f"{cause}, and {setting} is {floor:g}", "budget_sqnr_db")
    if main_score(figures) is None:
        # A low SQNR can be harmless: a detector's score may just move to the next anchor.
        message += " With labels, the task's metric decides instead."
    raise InputError(message)


def _refusal(cause: str, budget: str, remark: str = "") -> str:
    cure = f"Try quantize.effort=best, set quantize.{budget} to tune toward the limit"
    return f"{cause}: this model was not exported.{remark}\n{cure}, or relax the limit."
