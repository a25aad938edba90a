"""One objective of time and error, which chooses the precisions and the rescales that add nodes."""

import dataclasses
import functools
import math
from collections.abc import Callable

from ptqflow.calibration.collect import with_rescales, with_sensitivities
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.numerics.times import TimeTable
from ptqflow.planning.options import QuantizeOptions, time_table
from ptqflow.planning.plan import Placement
from ptqflow.planning.prices import Prices
from ptqflow.planning.reasons import priced_decisions
from ptqflow.planning.solver import NEGLIGIBLE_TIME, Price, Problem, Solution
from ptqflow.planning.target import Target
from ptqflow.rescaling.v1.rewrite import Entry
from ptqflow.search.rescales import Candidate, candidates, paying

# The objective, in shares of the model's time. Each dB of SQNR is worth the first. Noise also costs
# the second times its power, which takes over under 23 dB, where tasks begin to lose accuracy.
TIME_FOR_A_DB, TIME_FOR_NOISE = 0.015, 12.0
# Past 45 dB, more fidelity is worth ever less.
FAINT_NOISE = 3e-5
# The solver's weight on noise is searched between these.
LEAST_WEIGHT, MOST_WEIGHT = 0.25, 2.0**20
FINEST_STEP = 1.1
# Effort `best` promises a tenth more time at most. The rest is room for the time table's error.
SLIGHTLY_SLOWER = 1.07


def objective(price: Price) -> float:
    decibels = 10 * math.log10(price.noise + FAINT_NOISE)
    error = TIME_FOR_A_DB * decibels + TIME_FOR_NOISE * price.noise
    return math.log(price.time + NEGLIGIBLE_TIME) + price.penalty + error


class Placer:
    """`default` minimizes the objective. Budgets take other solutions, with the same rescales."""

    def __init__(
        self, calibration: Calibration, target: Target, options: QuantizeOptions, table: TimeTable
    ) -> None:
        self.calibration = calibration
        self.prices = Prices(calibration, target, options, table)
        usual_time = self.prices.problem({}).usual_time()
        offered = candidates(calibration, self.prices, target, table)
        slope = TIME_FOR_A_DB * 10 / math.log(10) / FAINT_NOISE
        weights = [
            TIME_FOR_NOISE * 2**n for n in range(math.ceil(math.log2(slope / TIME_FOR_NOISE)))
        ]

        def attempt(weight: float) -> tuple[Solution, list[Candidate]]:
            chosen = paying(offered, weight * usual_time)
            solution = self._with(chosen).solve(weight)
            return solution, [candidate for candidate in chosen if candidate.serves(solution)]

        attempts = list(map(attempt, weights))
        best, chosen = min(attempts, key=lambda a: (not a[0].quantizes, objective(a[0].price)))
        self.rescales: list[Entry] = [entry for c in chosen for entry in c.proposal.entries]
        self._problem = self._with(chosen)
        self.solve = functools.cache(self._problem.solve)
        self.default = self.solve(best.error_weight)
        if not self.default.quantizes:
            self.default = self.most_faithful(lambda _: True)

    def most_faithful(self, is_allowed: Callable[[Solution], bool]) -> Solution:
        """Of the solutions that are fast enough, or else the fastest."""
        low, high = LEAST_WEIGHT, MOST_WEIGHT
        while high / low > FINEST_STEP:
            solution = self.solve(middle := math.sqrt(low * high))
            low, high = (
                (middle, high) if solution.quantizes and is_allowed(solution) else (low, middle)
            )
        return self.solve(low) if self.solve(low).quantizes else self._problem.preferred()

    def slightly_slower(self) -> Solution:
        limit = SLIGHTLY_SLOWER * self.default.price.time
        return self.most_faithful(lambda solution: solution.price.time <= limit)

    def prediction(self, solution: Solution) -> dict[str, float]:
        return {
            "sqnr_db": round(solution.price.sqnr_db, 2),
            "speedup": round(self.speedup(solution), 2),
        }

    def speedup(self, solution: Solution) -> float:
        return self.prices.float_time / max(solution.price.time, 1.0)

    def float_layers(self, solution: Solution) -> tuple[str, ...]:
        """Those that could have computed in integers, and do not."""
        able = (n for n in self.prices.layer_names if "integer" in self._problem.options[n])
        return tuple(name for name in able if solution.choice[name] in ("float", "weights"))

    def decisions(self, solution: Solution) -> Placement:
        """For the nodes that had a choice, each with its price."""
        decided = priced_decisions(self._problem, solution)
        for node, leader in self.prices.leaders.items():
            decision = decided.get(edit.name(leader))
            if node is not leader and decision and decision.precision != "integer":
                decided[edit.name(node)] = decision._replace(precision="float")
        return decided

    def layer_sqnr_db(self) -> dict[str, float]:
        """The SQNR with only that layer quantized, the most harmful layer first."""
        alone = {name: self._problem.alone(name) for name in self.prices.layer_names}
        ranked = sorted(alone.items(), key=lambda item: -item[1].noise)
        return {name: round(price.sqnr_db, 2) for name, price in ranked}

    def _with(self, chosen: list[Candidate]) -> Problem:
        effects = {name: effect for c in chosen for name, effect in c.effects.items()}
        return self.prices.problem(effects)


def best_placer(
    calibration: Calibration, samples: Samples, target: Target, options: QuantizeOptions
) -> Placer:
    """With one scale for each weight tensor, equal weight ranges may beat calibration's choice."""
    table, calibrations = time_table(options, target.times), [calibration]
    for proposal in calibration.proposals:
        if proposal.for_per_tensor_weights and not (options.per_channel and target.per_channel):
            equalized = with_sensitivities(
                with_rescales(calibration, proposal.entries, samples), samples
            )
            calibrations.append(dataclasses.replace(equalized, proposals=calibration.proposals))
    placers = (Placer(each, target, options, table) for each in calibrations)
    return min(placers, key=lambda placer: objective(placer.default.price))
