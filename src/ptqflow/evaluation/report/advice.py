"""The verdict on a model, and the parameter changes that are worth a try."""

import shlex
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ptqflow.backends.node_settings import entry_for
from ptqflow.backends.targets import TARGETS
from ptqflow.evaluation.evaluate import Figures
from ptqflow.evaluation.fidelity import FAITHFUL_DB, FLOOR_DB
from ptqflow.evaluation.runtimes import MAX_GAP_DB, describe_runtime, gap_db
from ptqflow.tasks.metrics import CUSTOM, Score, judged_score
from ptqflow.utils.overrides import experiment_command, override_value

# A loss of this share of the float score is small, however sure it is.
SMALL_LOSS = 0.02
FASTER = 1.05

# Where a setting is typed.
Spelling = Literal["pipeline", "command", "python"]


class Verdict(NamedTuple):
    # good, mixed or bad
    tone: str
    text: str


class Suggestion(NamedTuple):
    changes: dict[str, Any]
    why: str


def spelled(spelling: Spelling, changes: dict[str, Any]) -> str:
    if spelling == "pipeline":
        return experiment_command(changes)
    if spelling == "python":
        return ", ".join(f"{key.rpartition('.')[2]}={value!r}" for key, value in changes.items())
    return " ".join(f"-S {shlex.quote(f'{k}={override_value(v)}')}" for k, v in changes.items())


def verdict(figures: Figures) -> Verdict:
    kept, speedup, score = _keeps_accuracy(figures), figures["speedup"], judged_score(figures)
    if figures.get("non_finite"):
        accuracy = f"gives NaN or infinity on {figures['non_finite']} sample(s)"
    elif score is None or figures.get("near_chance"):
        manner = "closely follows" if kept else "differs from"
        accuracy = f"{manner} the float model ({figures['sqnr_db']:.1f} dB)"
    elif not _is_clear_loss(score):
        accuracy = "shows no clear loss of accuracy"
    else:
        metric = score.metric
        amount = metric.amount(float(f"{score.loss:.3g}"))
        if metric.title == CUSTOM.title:
            accuracy = f"is worse by {amount} in your metric"
        elif metric.lower_is_better:
            accuracy = f"raises the {metric.noun} by {amount}"
        else:
            accuracy = f"loses {amount} of {metric.noun}"
    fast = speedup >= FASTER or figures["latency_is_host_only"]
    if figures["latency_is_host_only"]:
        speed = "Its speed must be measured on the target"
    else:
        speed = (
            f"It runs {speedup:.2f} times as fast" if fast else f"It is no faster ({speedup:.2f}x)"
        )
        speed += ", by a noisy timing" * figures.get("latency_is_noisy", False)
    smaller = figures["float_size_mb"] / figures["size_mb"]
    poor = figures["sqnr_db"] < FLOOR_DB and not kept
    runtime = figures.get("runtime", {})
    if "refusal" in runtime or gap_db(runtime) > MAX_GAP_DB:
        return Verdict("bad", describe_runtime(runtime))
    tone = "bad" if poor else "good" if kept and fast else "mixed"
    size = f"is {smaller:.1f} times smaller" if round(smaller, 1) > 1 else "is no smaller"
    return Verdict(tone, f"The {figures['variant']} model {accuracy}, and {size}. {speed}.")


def suggestions(
    figures: Figures, parameters: dict[str, Any], summary: dict[str, Any]
) -> Iterator[Suggestion]:
    def now(key: str) -> Any:
        return parameters[f"quantize.{key}"]

    target = TARGETS[parameters["target"]]
    if now("effort") == "fast":
        yield Suggestion({"quantize.effort": "standard"}, "Fits the weights to the data.")
    if not now("per_channel") and target.per_channel:
        yield Suggestion({"quantize.per_channel": True}, "Gives each channel a scale of its own.")
    if now("method") != "mse":
        yield Suggestion({"quantize.method": "mse"}, "Chooses each range by its error.")
    if now("effort") == "standard":
        yield Suggestion(
            {"quantize.effort": "best"}, "Often a little more faithful, for more time."
        )
    if not _keeps_accuracy(figures) or figures["sqnr_db"] < FLOOR_DB:
        shares = summary.get("outlook", {}).get("error_shares", ())
        if ranking := list(summary.get("sensitivity", shares)):
            names = [*now("exclude"), entry_for(ranking[0])]
            yield Suggestion({"quantize.exclude": names}, "Keeps the most harmful layer in float.")
        else:
            yield Suggestion({"quantize.sensitivity": True}, "Finds the layers that do the harm.")
        wanted = {"quantize.budget_sqnr_db": round(max(figures["sqnr_db"] + 3, FLOOR_DB))}
        yield Suggestion(wanted, "Finds the fastest model that reaches this.")
    if target.alternative and figures["variant"] == "INT8":
        yield Suggestion({"target": target.alternative.target}, target.alternative.why)
    if figures["speedup"] < FASTER and not figures["latency_is_host_only"]:
        if now("activation_dtype") not in ("auto", "uint8"):
            yield Suggestion({"quantize.activation_dtype": "auto"}, "The fastest kernels here.")
        elif figures["variant"] == "INT8":
            why = "With no speed to gain, this keeps the small size and rounds no activations."
            yield Suggestion({"quantize.mode": "weights", "quantize.format": "qdq"}, why)


def _keeps_accuracy(figures: Figures) -> bool:
    if figures.get("non_finite") or figures.get("near_chance"):
        return bool(figures["sqnr_db"] >= FAITHFUL_DB)
    if (score := judged_score(figures)) is None:
        return bool(figures["sqnr_db"] >= FAITHFUL_DB)
    is_small = score.metric.shows_ruin and score.loss <= SMALL_LOSS * abs(score.of_float or 0)
    return is_small or not _is_clear_loss(score)


def _is_clear_loss(score: Score) -> bool:
    return (score.loss_interval[0] if score.loss_interval else score.loss) > 0
