"""Explain what limits a quantized model's speed, and suggest settings that would raise it."""

from collections.abc import Iterator
from typing import Any

from ptqflow.backends.node_settings import entry_for
from ptqflow.core.goal import FLOOR_DB
from ptqflow.evaluation.report.advice import Suggestion
from ptqflow.evaluation.report.times import ADDED, CONVERSIONS, LAYER_GROUPS, Times

# A smaller speed-up is within the error of the time table and of a measurement.
MIN_GAIN = 1.03
# One layer's time is less certain than the total, so the layer must be this much slower.
MIN_LAYER_SLOWDOWN = 1.2
# Keeps a suggested exclude list short enough to type.
MAX_EXCLUDED = 8


def bottleneck(times: Times) -> str:
    """Say in a few sentences where the time goes."""
    total, layers = times.total, times.of(*LAYER_GROUPS.values())
    if not (layers.float_ms and layers.quantized_ms):
        return ""
    conversions_ms, added_ms = times.of(CONVERSIONS).quantized_ms, times.of(ADDED).quantized_ms
    text = (
        f"Convolutions and matrix products take {layers.float_ms / total.float_ms:.0%} of the "
        f"float model's time, and run {layers.float_ms / layers.quantized_ms:.2f} times as fast "
        f"when quantized. Of the quantized model's time, {conversions_ms / total.quantized_ms:.0%} "
        f"goes to conversions between float and integers, and {added_ms / total.quantized_ms:.0%} "
        "to other nodes that ptqflow added."
    )
    rest_ms = total.quantized_ms - layers.quantized_ms - conversions_ms - added_ms
    if rest_ms > total.quantized_ms / 3:
        text += (
            f" The other operators take {rest_ms / total.quantized_ms:.0%}, so even layers that "
            f"took no time would give only {total.float_ms / rest_ms:.2f}x."
        )
    return text


def suggestions(
    times: Times, parameters: dict[str, Any], summary: dict[str, Any]
) -> Iterator[Suggestion]:
    yield from _speedup_budget(parameters, summary)
    if not (total_ms := times.total.quantized_ms):
        return
    min_saving = 1 - 1 / MIN_GAIN
    saving = times.of(ADDED).quantized_ms / total_ms
    if summary["rescales"] and saving > min_saving:
        yield Suggestion(
            {"calibrate.smooth": "none", "calibrate.equalize": "none"},
            f"Up to {saving:.0%} less time, which the nodes for smoothing and equalization take. "
            "Expect more error.",
        )
    quantized = {name for name, layer in summary["layers"].items() if layer["precision"] != "float"}
    slower = [
        row
        for row in times.layers
        if row.name in quantized and 0 < MIN_LAYER_SLOWDOWN * row.float_ms < row.quantized_ms
    ]
    slower = sorted(slower, key=lambda row: row.float_ms - row.quantized_ms)[:MAX_EXCLUDED]
    saving = sum(row.quantized_ms - row.float_ms for row in slower) / total_ms
    if saving > min_saving and len(slower) < len(quantized):
        entries = [entry_for(row.name) for row in slower]
        yield Suggestion(
            {"quantize.exclude": [*parameters["quantize.exclude"], *entries]},
            f"Up to {saving:.0%} less time, and less error: these layers were faster in "
            "float here. Their weights stay float, and new conversions take some of the gain.",
        )


def _speedup_budget(parameters: dict[str, Any], summary: dict[str, Any]) -> Iterator[Suggestion]:
    """Suggest the fastest point of the predicted Pareto front that stays above the SQNR floor."""
    front = summary.get("outlook", {}).get("front", ())
    # Another budget would override the suggested one.
    budgets = (parameters.get(f"quantize.budget_{key}") for key in ("drop", "sqnr_db", "mb"))
    if not front or any(budget is not None for budget in budgets):
        return
    current = summary["predicted"]
    # Differences in SQNR are predicted better than its level, so anchor it at the measured one.
    offset_db = summary["check"]["sqnr_db"] - current["sqnr_db"]
    usable = (point for point in front if point["sqnr_db"] + offset_db >= FLOOR_DB)
    fastest = max(usable, key=lambda point: point["speedup"], default=None)
    if fastest and fastest["speedup"] >= MIN_GAIN * max(current["speedup"], 1):
        yield Suggestion(
            # Rounded down, so that the solver can reach it.
            {"quantize.budget_speedup": round(fastest["speedup"] - 0.01, 2)},
            f"Predicted: {1 - current['speedup'] / fastest['speedup']:.0%} less time, and "
            f"{fastest['sqnr_db'] - current['sqnr_db']:+.1f} dB.",
        )
