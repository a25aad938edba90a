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
    # The target sets these fields. They are compared with predicted times and SQNRs.

    # One dB of SQNR is worth this much extra time.
    time_per_db: float = 0.025
    # The limit on extra time. It is within timing noise, so the model keeps its full integer speed.
    max_extra_time: float = 0.03
    # The limit on `Cost.penalty`, mainly file size. About 8% of the weights may stay in float32.
    max_penalty: float = 0.03
    # A model is "fragile" if its fastest solution is predicted under FLOOR_DB, and may then be this
    # much slower. Such predictions are often too pessimistic, so only a measurement justifies more.
    max_extra_time_if_fragile: float = 0.15
    # A target whose kernels are less exact than the Q/DQ graph sets this. The same extra time may
    # then be spent to reach this predicted SQNR.
    min_predicted_db: float = -math.inf
    # A tiny model (under 0.2 ms) has little speed to lose. So if its fastest solution is under this
    # SQNR or under `min_predicted_db`, the limits on extra time and on the penalty are lifted.
    tiny_fragile_db: float = FLOOR_DB

    # The user's settings give the remaining fields.

    # The speed-up over float is predicted from the time table, and is not measured.
    min_speedup: float | None = None
    # These two are checked by running the model on the tuning samples.
    min_sqnr_db: float | None = None
    max_drop: float | None = None
    # True if the user set `min_sqnr_db` or `max_drop`. Otherwise `min_sqnr_db` is FLOOR_DB or None.
    is_budget: bool = False
    # The search aims this far above `min_sqnr_db`, since a few samples measure the SQNR roughly.
    margin_db: float = 0.0
