"""What a quantized model should achieve: how fidelity is traded against time, and any budget.

Extra time is counted from the fastest quantized model, as a fraction: 0.03 is 3% slower.
"""

import math
from dataclasses import dataclass

# Below this SQNR a model is seldom usable, so by default it is refused.
FLOOR_DB = 15.0
# From this SQNR on, the error is about 3% of the output, and the model counts as faithful.
FAITHFUL_DB = 30.0


@dataclass(frozen=True, kw_only=True)
class Goal:
    # The first group holds a target's defaults. They apply to predicted costs.

    # One dB of SQNR is worth this much extra time.
    time_per_db: float = 0.025
    # The default promises full integer speed, so it spends no more than timing noise would hide.
    max_extra_time: float = 0.03
    # The limit on `Cost.penalty`. It lets about 8% of the weights stay in float32.
    max_penalty: float = 0.03
    # A model is "fragile" if its fastest solution is predicted under FLOOR_DB, and may then be this
    # much slower. Predictions that low are often too low, so only a measurement justifies more.
    max_extra_time_if_fragile: float = 0.15
    # Hardware that is less exact than the Q/DQ graph spends that time to reach this SQNR too.
    min_predicted_db: float = -math.inf
    # A tiny model has little speed to lose. It counts as fragile under this SQNR too, and if it
    # is fragile, no limit applies.
    tiny_fragile_db: float = FLOOR_DB

    # The second group comes from the user's settings.

    # Checked against the time table, not a clock.
    min_speedup: float | None = None
    # These two are checked by running the model on the tuning samples.
    min_sqnr_db: float | None = None
    max_drop: float | None = None
    # True if the user set one of those two limits. Otherwise `min_sqnr_db` is only the floor.
    is_budget: bool = False
    # Wanted above `min_sqnr_db` if it can be had, since a few samples measure the SQNR roughly.
    margin_db: float = 0.0
