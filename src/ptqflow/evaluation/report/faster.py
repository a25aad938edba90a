"""Why a model is no faster, and the settings that would make it so."""

from collections.abc import Iterator
from typing import Any

from ptqflow.backends.node_settings import entry_for
from ptqflow.evaluation.fidelity import FLOOR_DB
from ptqflow.evaluation.report.advice import Suggestion
from ptqflow.evaluation.report.times import ADDED, CONVERSIONS, LAYER_GROUPS, Times

# A smaller gain is within the error of the time table, and of a timing.
MIN_GAIN = 1.03
MAX_EXCLUDED = 8


def bottleneck(times: Times) -> str:
    total, layers = times.total, times.of(*LAYER_GROUPS.values())
    if not (layers.before and layers.after):
        return ""
    text = (
        f"The layers that multiply take {layers.before / total.before:.0%} of the float model's "
        f"time, and now run {layers.before / layers.after:.2f} times as fast. Conversions take "
        f"{times.of(CONVERSIONS).after / total.after:.0%} of the quantized model's time, and the "
        f"nodes that ptqflow added {times.of(ADDED).after / total.after:.0%}."
    )
    rest = total.after - layers.after - times.of(CONVERSIONS, ADDED).after
    if 3 * rest > total.after:
        text += (
            f" The other operators take {rest / total.after:.0%}, so even layers that took no time "
            f"would give only {total.before / rest:.2f}x."
        )
    return text


def suggestions(
    times: Times | None, parameters: dict[str, Any], summary: dict[str, Any]
) -> Iterator[Suggestion]:
    yield from _predicted(parameters, summary)
    if times is None or not (total := times.total.after):
        return
    saved = times.of(ADDED).after
    if summary["rescales"] and saved * MIN_GAIN > (MIN_GAIN - 1) * total:
        yield Suggestion(
            {"calibrate.smooth": "none", "calibrate.equalize": "none"},
            f"Up to {saved / total:.0%} less time, by the added nodes' share. They rescale "
            "channels, so expect more error.",
        )
    quantized = {name for name, own in summary["layers"].items() if own["precision"] != "float"}
    slower = [
        row for row in times.layers if row.name in quantized and 0 < 1.2 * row.before < row.after
    ]
    slower = sorted(slower, key=lambda row: row.before - row.after)[:MAX_EXCLUDED]
    saved = sum(row.after - row.before for row in slower)
    if saved * MIN_GAIN > (MIN_GAIN - 1) * total and len(slower) < len(quantized):
        entries = [entry_for(row.name) for row in slower]
        yield Suggestion(
            {"quantize.exclude": [*parameters["quantize.exclude"], *entries]},
            f"Up to {saved / total:.0%} less time, and less error: these layers were faster in "
            "float here. Their weights stay float, and new conversions take some of the gain.",
        )


def _predicted(parameters: dict[str, Any], summary: dict[str, Any]) -> Iterator[Suggestion]:
    """The fastest placement that is still usable. An accuracy budget would overrule it."""
    front = summary.get("outlook", {}).get("front", ())
    # The predicted differences are surer than the predicted level.
    shift = summary["check"]["sqnr_db"] - summary["predicted"]["sqnr_db"] if front else 0
    usable = [point for point in front if point["sqnr_db"] + shift >= FLOOR_DB]
    budgets = (parameters.get(f"quantize.budget_{key}") for key in ("drop", "sqnr_db", "mb"))
    if not usable or any(budget is not None for budget in budgets):
        return
    now, fastest = summary["predicted"], max(usable, key=lambda point: point["speedup"])
    if fastest["speedup"] >= MIN_GAIN * max(now["speedup"], 1):
        yield Suggestion(
            # Rounded down, so that the solver can reach it.
            {"quantize.budget_speedup": round(fastest["speedup"] - 0.01, 2)},
            f"Predicted: {1 - now['speedup'] / fastest['speedup']:.0%} less time, and "
            f"{fastest['sqnr_db'] - now['sqnr_db']:+.1f} dB.",
        )
