"""The report's verdict on a model, and the settings that are worth trying next."""

import shlex
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ptqflow.backends.node_settings import entry_for
from ptqflow.backends.targets import TARGETS
from ptqflow.core.goal import FAITHFUL_DB, FLOOR_DB
from ptqflow.evaluation.accuracy import Figures
from ptqflow.evaluation.runtimes import describe_runtime, disagrees
from ptqflow.tasks.metrics import CUSTOM, Score, judged_score
from ptqflow.utils.overrides import experiment_command, override_value

# A loss of up to this share of the float score is acceptable, even if it is significant.
SMALL_LOSS = 0.02
# A smaller speed-up is reported as none, since timings vary by a few percent.
MIN_SPEEDUP = 1.05
# A suggested SQNR budget asks for half the present noise power.
BUDGET_STEP_DB = 3

# How the user runs ptqflow, which decides the syntax of a suggested setting.
Interface = Literal["pipeline", "command", "python"]


class Verdict(NamedTuple):
    tone: Literal["good", "mixed", "bad"]
    text: str


class Suggestion(NamedTuple):
    # New values, under the dotted keys of params.yaml.
    changes: dict[str, Any]
    why: str


def format_changes(interface: Interface, changes: dict[str, Any]) -> str:
    """Write settings as the user would type them."""
    if interface == "pipeline":
        return experiment_command(changes)
    if interface == "python":
        return ", ".join(f"{key.rpartition('.')[2]}={value!r}" for key, value in changes.items())
    settings = (f"{key}={override_value(value)}" for key, value in changes.items())
    return " ".join(f"-S {shlex.quote(setting)}" for setting in settings)


def verdict(figures: Figures) -> Verdict:
    runtime = figures.get("runtime", {})
    if disagrees(runtime):
        return Verdict("bad", describe_runtime(runtime))
    ratio = figures["float_size_mb"] / figures["size_mb"]
    size = f"is {ratio:.1f} times smaller" if round(ratio, 1) > 1 else "is no smaller"
    accuracy, speed = _describe_accuracy(figures), _describe_speed(figures)
    text = f"The {figures['variant']} model {accuracy}, and {size}. {speed}."
    if _keeps_accuracy(figures):
        return Verdict("mixed" if _is_no_faster(figures) else "good", text)
    return Verdict("bad" if figures["sqnr_db"] < FLOOR_DB else "mixed", text)


def _describe_accuracy(figures: Figures) -> str:
    if figures.get("non_finite"):
        return f"gives NaN or infinity on {figures['non_finite']} sample(s)"
    score = judged_score(figures)
    if score is None or figures.get("near_chance"):
        relation = "closely follows" if _keeps_accuracy(figures) else "differs from"
        return f"{relation} the float model ({figures['sqnr_db']:.1f} dB)"
    if not _is_significant_loss(score):
        return "shows no clear loss of accuracy"
    metric = score.metric
    amount = metric.amount(float(f"{score.loss:.3g}"))
    if metric.title == CUSTOM.title:
        return f"is worse by {amount} in your metric"
    if metric.lower_is_better:
        return f"raises the {metric.noun} by {amount}"
    return f"loses {amount} of {metric.noun}"


def _describe_speed(figures: Figures) -> str:
    if figures["latency_is_host_only"]:
        return "Its speed must be measured on the target"
    caveat = ", but the timing is noisy" if figures.get("latency_is_noisy") else ""
    if _is_no_faster(figures):
        return f"It is no faster ({figures['speedup']:.2f}x){caveat}"
    return f"It runs {figures['speedup']:.2f} times as fast{caveat}"


def suggestions(
    figures: Figures, parameters: dict[str, Any], summary: dict[str, Any]
) -> Iterator[Suggestion]:
    target, effort = TARGETS[parameters["target"]], parameters["quantize.effort"]
    if effort == "fast":
        why = "Refines the weights on the calibration data, with GPTQ and bias correction."
        yield Suggestion({"quantize.effort": "standard"}, why)
    if not parameters["quantize.per_channel"] and target.capabilities.per_channel:
        yield Suggestion({"quantize.per_channel": True}, "Gives each channel a scale of its own.")
    if parameters["quantize.method"] != "mse":
        why = "Gives each activation the range with the least squared error."
        yield Suggestion({"quantize.method": "mse"}, why)
    if effort == "standard":
        why = "Often a little more accurate. Quantizing takes longer."
        yield Suggestion({"quantize.effort": "best"}, why)
    if not _keeps_accuracy(figures) or figures["sqnr_db"] < FLOOR_DB:
        error_shares = summary.get("outlook", {}).get("error_shares", ())
        if most_sensitive := list(summary.get("sensitivity", error_shares)):
            names = [*parameters["quantize.exclude"], entry_for(most_sensitive[0])]
            why = "Keeps the most sensitive layer in float."
            yield Suggestion({"quantize.exclude": names}, why)
        else:
            yield Suggestion({"quantize.sensitivity": True}, "Ranks the layers by sensitivity.")
        budget = round(max(figures["sqnr_db"] + BUDGET_STEP_DB, FLOOR_DB))
        why = "Finds the fastest model that reaches this SQNR."
        yield Suggestion({"quantize.budget_sqnr_db": budget}, why)
    if (other := target.capabilities.full_range_target) and figures["variant"] == "INT8":
        why = "Uses all 8 bits of the weights. Only if every CPU that you ship to has VNNI."
        yield Suggestion({"target": other}, why)
    if _is_no_faster(figures):
        if parameters["quantize.activation_dtype"] not in ("auto", "uint8"):
            why = "Uses the activation type with this target's fastest kernels."
            yield Suggestion({"quantize.activation_dtype": "auto"}, why)
        elif figures["variant"] == "INT8":
            why = "With no speed to gain, this keeps the small size and quantizes no activations."
            yield Suggestion({"quantize.mode": "weights", "quantize.format": "qdq"}, why)


def _is_no_faster(figures: Figures) -> bool:
    return bool(figures["speedup"] < MIN_SPEEDUP and not figures["latency_is_host_only"])


def _keeps_accuracy(figures: Figures) -> bool:
    """Go by the task's metric if that is informative, and otherwise by the SQNR."""
    score = judged_score(figures)
    if score is None or figures.get("non_finite") or figures.get("near_chance"):
        return bool(figures["sqnr_db"] >= FAITHFUL_DB)
    # A user's metric may be on any scale, so no share of it is known to be small.
    is_small = score.metric.shows_ruin and score.loss <= SMALL_LOSS * abs(score.of_float or 0)
    return is_small or not _is_significant_loss(score)


def _is_significant_loss(score: Score) -> bool:
    return (score.loss_interval[0] if score.loss_interval else score.loss) > 0
