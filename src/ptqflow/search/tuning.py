"""Meet an accuracy budget with the fewest layers in float.

1. Try the other range methods, and go on with the most faithful.
2. Put the 1, 2, 4, ... most sensitive layers in float until the budget holds, then bisect.
3. Try to do without each of those layers, the least sensitive first.
"""

import contextlib
import dataclasses
import logging
import time
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ptqflow.numerics.ranges import Method
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    method: Method
    float_layers: tuple[str, ...]
    sqnr_db: float
    # In the task's metric. None when only the SQNR is budgeted.
    drop: float | None
    meets_budget: bool

    @property
    def rank(self) -> tuple[float, ...]:
        """Higher is better."""
        if self.meets_budget:
            return 1, -len(self.float_layers), self.sqnr_db
        return 0, -(self.drop or 0), self.sqnr_db


class _OutOfTrialsError(Exception):
    pass


@dataclass
class Tuner:
    options: QuantizeOptions
    build: Callable[[Method, tuple[str, ...]], Plan]
    # A plan's SQNR, and its drop in the task's metric if that is budgeted.
    score: Callable[[Plan], tuple[float, float | None]]
    # Layer names, the most sensitive first.
    rank_layers: Callable[[Method], list[str]]

    def run(self) -> tuple[Plan, dict[str, Any]]:
        self._trials: list[Trial] = []
        self._start = time.monotonic()
        with contextlib.suppress(_OutOfTrialsError):
            self._search()
        best = max(self._trials, key=lambda trial: trial.rank)
        if not best.meets_budget:
            log.warning(
                "The budget was not met in %d trials. Keeping the best (%s). Raise "
                "quantize.max_trials or max_seconds, or widen the budget.",
                len(self._trials),
                _describe(best),
            )
        trials = [dataclasses.asdict(trial) for trial in self._trials]
        return self._best_plan, dataclasses.asdict(best) | {"trials": trials}

    def _search(self) -> None:
        for method in dict.fromkeys((self.options.method, *typing.get_args(Method))):
            if self._holds(method, []):
                return
        method = max(self._trials, key=lambda trial: trial.sqnr_db).method
        self._check_limits()
        # With every layer in float, nothing would be quantized.
        order = self.rank_layers(method)[:-1]
        too_few, enough = 0, 1
        while order and not self._holds(method, order[:enough]):
            if enough == len(order):
                return
            too_few, enough = enough, min(2 * enough, len(order))
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (
                (too_few, middle) if self._holds(method, order[:middle]) else (middle, enough)
            )
        kept = order[:enough]
        for name in reversed(kept[:-1]):
            if self._holds(method, fewer := [other for other in kept if other != name]):
                kept = fewer

    def _holds(self, method: Method, float_layers: list[str]) -> bool:
        self._check_limits()
        plan = self.build(method, tuple(float_layers))
        sqnr, drop = self.score(plan)
        most_drop, least_sqnr = self.options.budget_drop, self.options.budget_sqnr_db
        meets = (drop is None or most_drop is None or drop <= most_drop) and (
            least_sqnr is None or sqnr >= least_sqnr
        )
        trial = Trial(method, tuple(float_layers), round(sqnr, 3), drop, meets)
        if all(trial.rank > other.rank for other in self._trials):
            self._best_plan = plan
        self._trials.append(trial)
        log.info("Trial %d: %s", len(self._trials), _describe(trial))
        return meets

    def _check_limits(self) -> None:
        seconds = self.options.max_seconds
        late = seconds is not None and time.monotonic() - self._start >= seconds
        if self._trials and (late or len(self._trials) >= self.options.max_trials):
            raise _OutOfTrialsError


def _describe(trial: Trial) -> str:
    drop = "" if trial.drop is None else f", drop {trial.drop:.2f}"
    count = len(trial.float_layers)
    return f"{trial.method}, {count} layers back in float, {trial.sqnr_db:.1f} dB{drop}"
