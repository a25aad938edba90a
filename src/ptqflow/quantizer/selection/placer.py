"""One objective of time and error, which chooses the precisions and the rescales that add nodes."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable

from ptqflow.backends.target import Target, Thrift
from ptqflow.calibration.collect import with_rescales, with_sensitivities
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions, time_table
from ptqflow.core.plan import FLOAT_ARITHMETIC, STATIC, Assignment, Decision
from ptqflow.core.time_table import TimeTable
from ptqflow.data.samples import Samples
from ptqflow.evaluation.fidelity import FAITHFUL_DB, FLOOR_DB
from ptqflow.graph import edit
from ptqflow.quantizer.costs.estimate import TINY_MODELS_RESCALE, CostModel, Rescaled
from ptqflow.quantizer.costs.reasons import explained_decisions
from ptqflow.quantizer.costs.rescales import Candidate, candidates, paying
from ptqflow.quantizer.costs.solver import NEGLIGIBLE_TIME, Choice, Cost, Problem, Solution
from ptqflow.transforms.rescale import Entry

# The solver minimizes time + weight x noise, as shares of the model's time and the outputs' power.
# The default's weight is at least this: a tenth more time is well spent on a noise of 10%.
USABLE_WEIGHT = 1.0
# From there, the target's thrift says what each dB is worth. They may add this much of size.
MAX_PENALTY = 0.03
# Under the floor, any gain is taken for this much time, though for no more size. Predictions that
# low are often too low, so only a measurement may spend more: see careful.py.
SPARE_TIME_UNDER_THE_FLOOR = 0.15
# What is left of that time, once over the floor, buys only dB that are this cheap.
BARGAIN = Thrift(for_a_db=0.01)
# Of the multiply-adds, toward a target's aim.
MAX_WIDE_SHARE = 1 / 3
# Past 40 dB, more fidelity is worth ever less.
FAINT_NOISE = 1e-4
# Effort `best` promises a tenth more time at most. The rest is room for the time table's error.
SPARE_TIME_OF_BEST = 0.07
# The weight is searched between these.
MIN_WEIGHT, MAX_WEIGHT = 0.25, 2.0**20
# And up to this for a budget that lies further out. It leaves nothing noisy in integers.
UTMOST_WEIGHT = 2.0**40
FINEST_STEP = 1.1

# A solution, and the rescales that it counts on.
Attempt = tuple[Solution, list[Candidate]]


def objective(cost: Cost, thrift: Thrift) -> float:
    decibels = 10 * math.log10(cost.noise + FAINT_NOISE)
    return cost.expense + USABLE_WEIGHT * cost.noise + thrift.for_a_db * decibels


def _least_objective(attempt: Callable[[float], Attempt], thrift: Thrift) -> Attempt:
    """Doubles the weight on error, and takes finer steps once that would cost too much."""
    attempts, step = [attempt(weight := USABLE_WEIGHT)], 2.0
    fastest = attempts[0][0].cost
    # A model that is too small to time has no speed worth keeping, unless it is faithful as well.
    enough_db = FAITHFUL_DB if thrift.mixes_freely else FLOOR_DB
    is_free = fastest.time < NEGLIGIBLE_TIME and fastest.sqnr_db < enough_db
    steepest_slope = thrift.for_a_db * 10 / math.log(10) / FAINT_NOISE
    while step > FINEST_STEP and step * weight < steepest_slope:
        solution, chosen = attempt(step * weight)
        start, cost = attempts[0][0].cost, solution.cost
        lifts = (
            start.sqnr_db < FLOOR_DB
            and cost.noise < start.noise
            and cost.expense - fastest.expense <= SPARE_TIME_UNDER_THE_FLOOR
        )
        is_small = cost.penalty - fastest.penalty <= MAX_PENALTY
        is_fast = cost.expense - start.expense <= thrift.at_most
        if solution.quantizes and (is_free or (is_small and (lifts or is_fast))):
            attempts = [*([] if lifts else attempts), (solution, chosen)]
            weight *= step
        else:
            step = math.sqrt(step)
    best = min(attempts, key=lambda found: objective(found[0].cost, thrift))
    if fastest.sqnr_db < FLOOR_DB <= best[0].cost.sqnr_db:
        return _with_bargains(attempt, best, fastest, steepest_slope)
    return best


def _with_bargains(
    attempt: Callable[[float], Attempt], best: Attempt, fastest: Cost, most_weight: float
) -> Attempt:
    """Otherwise a fragile model's fidelity would hang on how far one step overshot the floor."""
    attempts, weight = [best], best[0].error_weight
    while (weight := 2 * weight) < most_weight:
        solution, chosen = attempt(weight)
        is_spare = solution.cost.expense - fastest.expense <= SPARE_TIME_UNDER_THE_FLOOR
        is_small = solution.cost.penalty - fastest.penalty <= MAX_PENALTY
        if not (solution.quantizes and is_spare and is_small):
            break
        attempts.append((solution, chosen))
    return min(attempts, key=lambda found: objective(found[0].cost, BARGAIN))


class Placer:
    """`default` minimizes the objective. Budgets take other solutions, with the same rescales."""

    def __init__(
        self, calibration: Calibration, target: Target, options: QuantizeOptions, table: TimeTable
    ) -> None:
        self.calibration, self.knows_ranges = calibration, options.has_priced_ranges
        self.costs = CostModel(calibration, target, options, table)
        self._problems: dict[tuple[int, ...], Problem] = {}
        plain = self._with([])
        penalty = plain.smallness * TINY_MODELS_RESCALE
        offered = candidates(calibration, self.costs, target, table, penalty)

        def attempt(weight: float) -> Attempt:
            chosen = paying(offered, plain.rates(weight))
            solution = self._with(chosen).solve(weight)
            return solution, [candidate for candidate in chosen if candidate.serves(solution)]

        best, chosen = _least_objective(attempt, target.default_goal)
        self.rescales: list[Entry] = [entry for c in chosen for entry in c.proposal.entries]
        self._problem, self._effects = self._with(chosen), _effects(chosen)
        self.solve = functools.cache(self._problem.solve)
        self.default = self.solve(best.error_weight)
        if not self.default.quantizes:
            self.default = self.most_faithful(lambda _: True)
        if (aim := target.default_goal.aim_db) and self.default.cost.sqnr_db < aim:
            wider = self.most_faithful(
                lambda found: (
                    found.cost.sqnr_db <= aim
                    and self.costs.wide_share(found.choice) <= MAX_WIDE_SHARE
                )
            )
            self.default = min(self.default, wider, key=lambda found: found.cost.noise)

    def most_faithful(self, is_allowed: Callable[[Solution], bool]) -> Solution:
        """Of the solutions that are fast enough, or else the fastest."""
        low, high = MIN_WEIGHT, MAX_WEIGHT
        if (solution := self.solve(high)).quantizes and is_allowed(solution):
            low, high = high, UTMOST_WEIGHT
        while high / low > FINEST_STEP:
            solution = self.solve(middle := math.sqrt(low * high))
            holds = solution.quantizes and is_allowed(solution)
            low, high = (middle, high) if holds else (low, middle)
        start, end = self.solve(low), self.solve(high)
        if not start.quantizes:
            return self._problem.preferred()

        def furthest(direction: int) -> Solution:
            def is_beyond(count: int) -> bool:
                mixed = self._problem.between(start, end, direction * count)
                return not (mixed.quantizes and is_allowed(mixed))

            count = bisect.bisect(range(1, len(start.choice) + 1), False, key=is_beyond)
            return self._problem.between(start, end, direction * count)

        # Layers that are alike all change at one weight, so a part of that step may still fit.
        return min(start, furthest(1), furthest(-1), key=lambda solution: solution.cost.noise)

    def within(self, expense: float) -> Solution:
        return self.most_faithful(lambda solution: solution.cost.expense <= expense)

    def slightly_slower(self) -> Solution:
        return self.within(self.default.cost.expense + SPARE_TIME_OF_BEST)

    def refinement_gain(self, solution: Solution) -> float:
        return self.costs.refinement_gain(solution.choice, self._effects)

    def speedup(self, solution: Solution) -> float:
        return self.costs.float_time / max(solution.cost.time, 1.0)

    def time_of(self, precisions: Choice) -> float:
        """By the same sum as a solution's time, with no rescales and no unpacked weights."""
        problem = self._with([])
        if any(
            precisions[n] == "dynamic" and "dynamic" not in own
            for n, own in problem.options.items()
        ):
            return math.inf  # The solver never takes such a layer, as with a dynamic Conv.
        choice: Choice = {
            name: precisions[name] if precisions[name] in legal else list(legal)[-1]
            for name, legal in problem.options.items()
        }
        cost = problem.rest + problem.cost_of(choice, choice)
        return cost.time + self.costs.unpacking_gain(choice)

    def unpacks_weights(self, solution: Solution) -> bool:
        """Other tools know DequantizeLinear best, so it stays where its time does not matter."""
        gain = self.costs.unpacking_gain(solution.choice)
        return gain > self._problem.usual_time() / 200

    def float_layers(self, solution: Solution) -> tuple[str, ...]:
        """Those that could have computed in integers, and do not."""
        able = (n for n in self.costs.layer_names if "integer" in self._problem.options[n])
        return tuple(name for name in able if solution.choice[name] in FLOAT_ARITHMETIC)

    def decisions(self, solution: Solution) -> Assignment:
        """For the nodes that had a choice, each with its cost."""
        decided = explained_decisions(self._problem, solution)
        for node, leader in self.costs.leaders.items():
            decision = decided.get(edit.name(leader))
            if node is not leader and decision:
                precision = decision.precision if decision.precision in STATIC else "float"
                decided[edit.name(node)] = Decision(precision, f"goes with {leader.name}")
        return decided

    def layer_sqnr_db(self) -> dict[str, float]:
        """The SQNR with only that layer quantized, the most harmful layer first."""
        alone = {name: self._problem.alone(name) for name in self.costs.layer_names}
        ranked = sorted(alone.items(), key=lambda item: -item[1].noise)
        return {name: round(cost.sqnr_db, 2) for name, cost in ranked}

    def layer_noises(self, solution: Solution) -> dict[str, float]:
        """What each layer's weights, and the grids at its edges, add to the outputs' error."""
        choice, cost_of = solution.choice, self._problem.cost_of
        return {n: cost_of({n: choice[n]}, choice).noise for n in self.costs.layer_names}

    def _with(self, chosen: list[Candidate]) -> Problem:
        if (key := tuple(id(candidate.proposal) for candidate in chosen)) not in self._problems:
            self._problems[key] = self.costs.problem(_effects(chosen))
        return self._problems[key]


def _effects(chosen: list[Candidate]) -> Rescaled:
    return {name: effect for candidate in chosen for name, effect in candidate.effects.items()}


def best_placer(
    calibration: Calibration, samples: Samples, target: Target, options: QuantizeOptions
) -> Placer:
    """With one scale for each weight tensor, equal weight ranges may beat calibration's choice."""
    table, calibrations = time_table(options, target.times), [calibration]
    for proposal in calibration.proposals:
        if proposal.for_per_tensor_weights and not (
            options.per_channel and target.capabilities.per_channel
        ):
            equalized = with_sensitivities(
                with_rescales(calibration, proposal.entries, samples), samples
            )
            calibrations.append(dataclasses.replace(equalized, proposals=calibration.proposals))
    placers = (Placer(each, target, options, table) for each in calibrations)
    return min(placers, key=lambda placer: objective(placer.default.cost, target.default_goal))
