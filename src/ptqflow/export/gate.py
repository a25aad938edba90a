"""The export gate: refuse to ship a model that lost too much accuracy, or is too slow.

Each check raises InputError, or returns a sentence on the limit that the model meets, or returns
None if it does not apply. To add one, list it in `_apply_limits`.
"""

import math
from collections.abc import Container

from ptqflow.evaluation.accuracy import Figures
from ptqflow.evaluation.fidelity import judged_db
from ptqflow.evaluation.runtimes import describe_runtime, disagrees, timed_out
from ptqflow.evaluation.verdict import Verdict, describe_change
from ptqflow.evaluation.verify import name_worst_output, non_finite_error
from ptqflow.export.options import ExportOptions
from ptqflow.export.speed_limit import check_speed
from ptqflow.tasks.language import ACCURACY
from ptqflow.tasks.metrics import Score, main_score, scores_in
from ptqflow.utils.errors import InputError

# What messages call the two limits. The command and the library have other names for them.
Names = tuple[str, str]
SETTINGS = "export.max_drop", "export.min_sqnr_db"


class DropError(InputError):
    """The task's metric is worse by more than the limit."""


def judge(
    figures: Figures, options: ExportOptions, names: Names = SETTINGS, explicit: Container[str] = ()
) -> Verdict:
    """Decide on the figures of metrics.json. A limit whose key is in `explicit` always applies."""
    try:
        met = _apply_limits(figures, options, names, explicit)
        return Verdict.passed(figures, met, _limited_score(figures, options.max_drop, explicit)[1])
    except InputError as error:
        return Verdict.refused(figures, str(error))


def check_gate(
    figures: Figures, options: ExportOptions, names: Names = SETTINGS, explicit: Container[str] = ()
) -> None:
    """Raise InputError if `judge` refuses the model."""
    try:
        _apply_limits(figures, options, names, explicit)
    except InputError as error:
        raise type(error)(f"This model was not exported. {error}") from None


def _apply_limits(
    figures: Figures, options: ExportOptions, names: Names, explicit: Container[str]
) -> list[str]:
    if count := figures.get("non_finite"):
        cure = "Add such samples to the calibration data, and quantize again."
        raise non_finite_error(f"{count} of {figures['samples']} evaluation samples", cure)
    score, is_unsure = _limited_score(figures, options.max_drop, explicit)
    wants_floor = "export.min_sqnr_db" in explicit
    # Check the SQNR only if the task's metric could miss a broken model, as when the float model
    # scores near chance, when the metric ignores some outputs, or when it is too noisy.
    is_blind = is_unsure or any(
        map(figures.get, ("near_chance", "has_unscored_outputs", "decodes"))
    )
    needs_floor = wants_floor or score is None or not score.metric.shows_ruin or is_blind
    met = (
        check_runtime(figures, options.max_runtime_gap_db),
        check_drop(figures, options.max_drop, names[0], explicit),
        check_floor(figures, options.min_sqnr_db if needs_floor else None, names[1]),
    )
    check_speed(figures, options.max_slowdown)
    wants_drop = "export.max_drop" in explicit and options.max_drop is not None
    if wants_drop and not (score or wants_floor):
        cause = f"{names[0]} needs labels, and the evaluation data has none."
        raise InputError(f"{cause}\nGive labelled data, or {names[1]}.")
    return list(filter(None, met))


def check_runtime(figures: Figures, limit: float | None) -> str | None:
    runtime = figures.get("runtime")
    if limit is None or runtime is None or runtime["kind"] == "simulation":
        return None
    if runtime.get("gives_scores"):  # No figure rests on the simulation.
        return None
    if timed_out(runtime):
        raise InputError(
            f"{runtime['name']} gave no result in time.\n"
            "Raise evaluate.runtime_seconds, or set evaluate.runtime to simulation."
        )
    if disagrees(runtime, limit):
        raise InputError(
            f"{describe_runtime(runtime)}\n"
            "`ptqflow inspect --target` names the operators that it lacks. Keep a node float with "
            "quantize.exclude, or set export.max_runtime_gap_db to null."
        )
    return f"{runtime['name']} accepts it."


def _limited_score(
    figures: Figures, limit: float | None, explicit: Container[str]
) -> tuple[Score | None, bool]:
    """Return the score that `max_drop` limits, and whether chance could explain its excess.

    A user's own limit is exact, and in the main metric's units. The default suits a percentage, and
    perplexity has no fixed scale, so there it limits the next-token accuracy instead. That accuracy
    and a decoded text's metric are noisy, so a loss that is not clearly too large passes.
    """
    score = main_score(figures)
    if score is None or limit != ExportOptions.max_drop or "export.max_drop" in explicit:
        return score, False
    score = next((other for other in scores_in(figures) if other.metric == ACCURACY), score)
    interval = score.loss_interval if figures.get("decodes") or score.metric == ACCURACY else None
    return score, bool(limit and interval and interval[0] <= limit < score.loss)


def check_drop(
    figures: Figures, limit: float | None, setting: str, explicit: Container[str] = ()
) -> str | None:
    score, is_unsure = _limited_score(figures, limit, explicit)
    if limit is None or score is None:
        return None
    if score.loss <= limit:
        which = "" if score.metric.is_main else f" of {score.metric.noun}"
        return (
            f"It loses no more than the {score.metric.amount(limit)}{which} that {setting} allows."
        )
    # A loss of NaN gets here too.
    certainty = _certainty(score, limit, figures.get("samples", 0))
    cause = f"{describe_change(score)}, and {setting} is {limit:g}.{certainty}"
    if is_unsure:
        return cause
    # An encoder-decoder's graphs are tuned one by one, and none has the metric by itself.
    budget = "budget_sqnr_db" if "latency_steps" in figures else "budget_drop"
    raise DropError(f"{cause}\n{_cure(budget, figures)}")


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


def check_floor(figures: Figures, floor: float | None, setting: str) -> str | None:
    if floor is None:
        return None
    if (sqnr_db := judged_db(figures, floor)) >= floor:
        return f"Its SQNR reaches the {floor:g} dB that {setting} asks for."
    cause = f"For {name_worst_output(figures, floor)} the SQNR is {sqnr_db:.1f} dB"
    if changed := figures.get("changed_length"):
        cause += f", with a changed length on {changed} of {figures['samples']} samples"
    if figures.get("near_chance"):
        cause = f"The float model is near chance on these labels, so the SQNR counts too. {cause}"
    message = f"{cause}, and {setting} is {floor:g}.\n{_cure('budget_sqnr_db', figures)}"
    if main_score(figures) is None and not figures.get("decodes"):
        # A low SQNR can be harmless: a detector's score may just move to the next anchor.
        message += " With labels, the task's metric decides instead."
    raise InputError(message)


def _cure(budget: str, figures: Figures) -> str:
    if figures.get("runtime", {}).get("gives_scores"):
        # Such a file is 8-bit throughout, so a budget has no precision to raise.
        return "Give more calibration data, or relax the limit."
    return f"Set quantize.{budget} to tune toward the limit, or relax the limit."
