"""Find the fastest placement that meets an accuracy budget, by measuring on the tuning samples.

1. If the default misses the budget, try the other range methods, and go on with the most faithful.
2. Bisect the solver's weight on error, between one that misses the budget and one that meets it.
3. Layers that are alike all change at one weight. So bisect the time that is left between the two.
4. A method that clips may miss the budget in any placement. Then repeat with the configured one.
"""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.core.ranges import METHODS, Method
from ptqflow.quantizer.costs.solver import Solution
from ptqflow.quantizer.selection.placer import (
    FINEST_STEP,
    MAX_WEIGHT,
    MIN_WEIGHT,
    UTMOST_WEIGHT,
    Placer,
)

log = logging.getLogger(__name__)

# A time table cannot tell placements apart that are nearer than this.
SAME_TIME = 0.01
# A smaller gain in time is not worth a trial.
NEAR_ENOUGH = 0.05


@dataclass(frozen=True)
class Trial:
    method: Method
    # Those that left integer arithmetic.
    float_layers: tuple[str, ...]
    predicted_speedup: float
    sqnr_db: float
    # In the task's metric. None when only the SQNR is budgeted.
    drop: float | None
    meets_budget: bool
    # What the search steers by. In a model too small to time, it counts the float layers.
    expense: float

    @property
    def rank(self) -> tuple[float, ...]:
        """Higher is better."""
        if self.meets_budget:
            return 1, -self.expense, self.sqnr_db
        return 0, -(self.drop or 0), self.sqnr_db


class _OutOfTrialsError(Exception):
    pass


@dataclass
class Tuner:
    options: QuantizeOptions
    placer: Placer
    build: Callable[[Method, Solution], Plan]
    # A plan's SQNR, and its drop in the task's metric if that is budgeted.
    score: Callable[[Plan], tuple[float, float | None]]

    def run(self, start: Solution, method: Method) -> tuple[Plan, Solution, dict[str, Any]]:
        self._trials: list[Trial] = []
        self._start = time.monotonic()
        try:
            self._search(start, method)
            cure = "No other placement is left to try: widen the budget"
        except _OutOfTrialsError:
            cure = "Raise quantize.max_trials or max_seconds, or widen the budget"
        best = max(self._trials, key=lambda trial: trial.rank)
        if not best.meets_budget:
            log.warning(
                "The budget was not met in %d trials. Keeping the best (%s). %s.",
                len(self._trials),
                _describe(best),
                cure,
            )
        trials = [dataclasses.asdict(trial) for trial in self._trials]
        return *self._best, dataclasses.asdict(best) | {"trials": trials}

    def _search(self, start: Solution, first: Method) -> None:
        methods = dict.fromkeys((first, *METHODS))
        holds = any(self._holds(method, start) for method in methods)
        method = max(self._trials, key=lambda trial: trial.rank).method
        self._search_weights(method, start, holds)
        if method != first and not any(trial.meets_budget for trial in self._trials):
            self._search_weights(first, start, holds=False)

    def _search_weights(self, method: Method, start: Solution, holds: bool) -> None:
        missing, meeting = (None, start) if holds else (start, None)
        low, high = (MIN_WEIGHT, start.error_weight) if holds else (start.error_weight, MAX_WEIGHT)
        while high / low > FINEST_STEP:
            solution = self.placer.solve(middle := math.sqrt(low * high))
            if missing and solution.choice == missing.choice:
                low = middle
            elif not solution.quantizes or (meeting and not _is_faster(solution, meeting)):
                high = middle
            elif self._holds(method, solution):
                high, meeting = middle, solution
            else:
                low, missing = middle, solution
        if missing:
            self._search_between(method, missing, meeting or self.placer.solve(UTMOST_WEIGHT))

    def _search_between(self, method: Method, missing: Solution, slower: Solution) -> None:
        low, high = missing.cost.expense, slower.cost.expense
        while high - low > NEAR_ENOUGH:
            solution = self.placer.within(middle := (low + high) / 2)
            if solution.cost.noise >= missing.cost.noise:
                low = middle
            elif self._holds(method, solution):
                high = min(middle, solution.cost.expense)
            else:
                low, missing = middle, solution

    def _holds(self, method: Method, solution: Solution) -> bool:
        self._check_limits()
        plan = self.build(method, solution)
        sqnr, drop = self.score(plan)
        most_drop, least_sqnr = self.options.budget_drop, self.options.budget_sqnr_db
        meets = (drop is None or most_drop is None or drop <= most_drop) and (
            least_sqnr is None or sqnr >= least_sqnr
        )
        floats, speedup = self.placer.float_layers(solution), self.placer.speedup(solution)
        expense = round(solution.cost.expense, 3)
        trial = Trial(method, floats, round(speedup, 3), round(sqnr, 3), drop, meets, expense)
        if all(trial.rank > other.rank for other in self._trials):
            self._best = plan, solution
        self._trials.append(trial)
        log.info("Trial %d: %s", len(self._trials), _describe(trial))
        return meets

    def _check_limits(self) -> None:
        seconds = self.options.max_seconds
        late = seconds is not None and time.monotonic() - self._start >= seconds
        if self._trials and (late or len(self._trials) >= self.options.max_trials):
            raise _OutOfTrialsError


def _is_faster(solution: Solution, other: Solution) -> bool:
    """In a model too small to time, that is to have more in integers."""
    return solution.cost.expense < other.cost.expense - SAME_TIME


def _describe(trial: Trial) -> str:
    drop = "" if trial.drop is None else f", drop {trial.drop:.3g}"
    speed = f"{len(trial.float_layers)} layers in float, about {trial.predicted_speedup:.2f}x"
    return f"{trial.method}, {speed}, {trial.sqnr_db:.1f} dB{drop}"
