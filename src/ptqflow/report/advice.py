"""The verdict on a model, and the parameter changes that are worth a try."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ptqflow.evaluation.fidelity import FLOOR_DB
from ptqflow.evaluation.report import Figures, task_metric
from ptqflow.evaluation.runtimes import MOST_GAP_DB, describe_runtime, gap_db
from ptqflow.targets import TARGETS

# Without an interval, a loss of up to this many points of mAP counts as small.
SMALL_MAP_LOSS = 1.0
FAITHFUL_DB = 30.0
FASTER = 1.05


class Verdict(NamedTuple):
    # good, mixed or bad
    tone: str
    text: str


class Suggestion(NamedTuple):
    changes: dict[str, Any]
    why: str


def verdict(figures: Figures) -> Verdict:
    kept, speedup, metric = _keeps_accuracy(figures), figures["speedup"], task_metric(figures)
    if figures.get("non_finite"):
        accuracy = f"gives NaN or infinity on {figures['non_finite']} sample(s)"
    elif metric is None or figures.get("near_chance"):
        manner = "closely follows" if kept else "differs from"
        accuracy = f"{manner} the float model ({figures['sqnr_db']:.1f} dB)"
    elif kept and (metric == "top1" or figures[f"{metric}_change"] >= 0):
        accuracy = "shows no clear loss of accuracy"
    else:
        title = {"top1": "points of top-1", "map": "points of mAP", "metric": "in your metric"}
        accuracy = f"loses {-figures[f'{metric}_change']:.3g} {title[metric]}"
    fast = speedup >= FASTER or figures["latency_is_host_only"]
    if figures["latency_is_host_only"]:
        speed = "Its speed must be measured on the target"
    else:
        speed = (
            f"It runs {speedup:.2f} times as fast" if fast else f"It is no faster ({speedup:.2f}x)"
        )
    smaller = figures["float_size_mb"] / figures["size_mb"]
    poor = figures["sqnr_db"] < FLOOR_DB and not kept
    runtime = figures.get("runtime", {})
    if "refusal" in runtime or gap_db(runtime) > MOST_GAP_DB:
        return Verdict("bad", describe_runtime(runtime))
    tone = "bad" if poor else "good" if kept and fast else "mixed"
    size = f"is {smaller:.1f} times smaller"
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
        if ranking := list(summary.get("sensitivity", ())):
            names = [*now("exclude"), ranking[0]]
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
    if "top1" in figures:
        return bool(figures["top1_change_high"] >= 0)
    if "map" in figures:
        return bool(figures["map_change"] >= -SMALL_MAP_LOSS)
    return bool(
        figures["metric_change"] >= 0 if "metric" in figures else figures["sqnr_db"] >= FAITHFUL_DB
    )
