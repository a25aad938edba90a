"""The gate's check of speed: refuse a model that is clearly slower than its plan promised.

Plans are made from predicted times, which can be wrong for a model or a CPU. The check goes by the
highest speed-up that the timing allows, so a noisy timing lets a model pass.
"""

from ptqflow.evaluation.accuracy import Figures
from ptqflow.utils.errors import InputError

# A model that is late by less than this in each run passes. A few calls from Python take as long.
NOTICEABLE_MS = 0.05


def check_speed(figures: Figures, limit: float | None) -> None:
    """`limit` is the share by which the model may take longer than promised."""
    promised, at_most = figures.get("promised_speedup"), figures.get("speedup_at_most")
    if limit is None or promised is None or at_most is None:
        return
    late_ms = figures["float_latency_ms"] * (1 / at_most - 1 / promised)
    late_ms /= 1 + figures.get("latency_steps", 0)
    if at_most * (1 + limit) >= promised or late_ms < NOTICEABLE_MS:
        return
    measured = f"The speed-up on this CPU is {figures['speedup']:.2f}x (at most {at_most:.2f}x)"
    cause, otherwise = "so it is slower than the float model", "set export.max_slowdown to null"
    if promised > 1:
        cause, otherwise = f"and quantize.budget_speedup is {promised:g}", "lower the budget"
    raise InputError(
        f"{measured}, {cause}.\n"
        "Run `ptqflow profile MODEL -o times.json`, and quantize with quantize.profile=times.json. "
        f"If you have done so, {otherwise}."
    )
