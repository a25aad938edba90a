"""Estimate a graph's trade-off between time and error: its Pareto frontier and best solution.

It also picks the rescales that add nodes, such as SmoothQuant with a Mul that cannot be folded.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass

from ptqflow.backends.target import Target
from ptqflow.calibration.collect import with_rescales, with_sensitivities
from ptqflow.calibration.result import Calibration
from ptqflow.core.goal import Goal
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import STATIC, Assignment, Decision
from ptqflow.graph import edit
from ptqflow.quantizer.costs.estimate import CostModel, Rescaled
from ptqflow.quantizer.costs.frontier import Frontier, objective
from ptqflow.quantizer.costs.reasons import explained_decisions
from ptqflow.quantizer.costs.rescales import (
    RescaleOffer,
    chosen_for,
    effects_of,
    problem_with,
    rescale_offers,
    weakened_smoothing,
    worthwhile,
)
from ptqflow.quantizer.costs.size_budget import TooSmallError, without_subgraphs
from ptqflow.quantizer.costs.solver import Choice, Problem, Solution
from ptqflow.quantizer.costs.speed import Speed, within_budget
from ptqflow.quantizer.graphs import Graph
from ptqflow.transforms.rescale import Rescale
from ptqflow.utils.parallel import single_threaded_blas

# Weights are dequantized once at load if no layer computes in integers, or if that saves this
# share of the time. Otherwise they keep their DequantizeLinear nodes, which other tools know best.
MIN_UNPACKING_GAIN = 0.005
# Integer kernels barely speed up a tiny model (under 0.2 ms), but the user asked for quantization.
# With this penalty, a layer stays in float only if that improves the SQNR by about 3 dB.
TINY_MODEL_PENALTY = 0.08
# This penalty keeps a layer integer even if that doubles the model's time. Negated, it bars that.
DECISIVE_PENALTY = 1.0


@dataclass(frozen=True)
class Tradeoff:
    calibration: Calibration
    # The chosen rescales. They are not yet applied to `calibration`.
    rescales: list[Rescale]
    costs: CostModel
    # How those rescales change the costs. They are part of every solution on the frontier.
    effects: Rescaled
    frontier: Frontier
    # The solution that is predicted to serve the goal best.
    predicted: Solution
    # The times on each kind of hardware that the target covers.
    speeds: list[Speed]
    # Those on this machine's kind, or else the first. They are reported, and decide nothing.
    here: Speed

    def speedup(self, solution: Solution) -> float:
        return self.here.speedup(solution)

    def count_slower(self, solution: Solution, goal: Goal) -> int:
        """Count the kinds of hardware on which a solution is noticeably slower than float."""
        return goal.keeps_float_speed * sum(s.is_slower(solution, goal.calls) for s in self.speeds)

    def shortfalls(self, goal: Goal) -> tuple[int, int]:
        """Count where the predicted solution is slower than float, and where it misses a budget."""
        missing = sum(s.speedup(self.predicted) < (goal.min_speedup or 0) for s in self.speeds)
        return self.count_slower(self.predicted, goal), missing

    def decisions(self, solution: Solution) -> Assignment:
        """Give each node that had a choice its precision, and the reason for it."""
        decided = explained_decisions(solution)
        # The nodes of one fused kernel share the choice that was made for one of them, the leader.
        for node, leader in self.costs.leaders.items():
            if node is not leader and (decision := decided.get(edit.name(leader))):
                precision = decision.precision if decision.precision in STATIC else "float"
                decided[edit.name(node)] = Decision(precision, f"goes with {leader.name}")
        return decided

    def unpacks_weights(self, solution: Solution) -> bool:
        """Decide whether weights-only layers are dequantized once at load, and not in each run."""
        gain = self.costs.unpacking_gain(solution.choice)
        has_integers = not {"integer", "dynamic"}.isdisjoint(solution.choice.values())
        return gain > has_integers * MIN_UNPACKING_GAIN * solution.problem.time_unit

    def time_without_rescales(self, precisions: Choice) -> float:
        """Predict the time of precisions that the solver did not choose, such as all dynamic."""
        problem, choice = self.costs.problem({}), {}
        for name, legal in problem.options.items():
            if precisions[name] == "dynamic" and "dynamic" not in legal:
                return math.inf  # A dynamic Conv is so slow that the solver has no cost for it.
            choice[name] = precisions[name] if precisions[name] in legal else list(legal)[-1]
        return problem.solution(choice).cost.time + self.costs.unpacking_gain(choice)


@single_threaded_blas()
def estimate_tradeoff(graph: Graph, target: Target, goal: Goal) -> Tradeoff:
    options = without_subgraphs(graph.options, graph.model)
    calibrations = _calibrations(graph, target)
    try:
        tradeoffs = [_estimate(c, target, options, goal) for c in calibrations]
    except TooSmallError as error:
        if options is graph.options and not graph.parent:
            raise
        # The size budget was split between the graph and its subgraphs by an estimate. So do not
        # fail yet: make this graph as small as it can be. The total is checked at the end.
        options = dataclasses.replace(options, budget_mb=error.min_mb)
        tradeoffs = [_estimate(c, target, options, goal) for c in calibrations]
    best = min(tradeoffs, key=lambda tradeoff: objective(tradeoff.predicted, goal))
    rescales = weakened_smoothing(best.calibration, options) + best.rescales
    return dataclasses.replace(best, rescales=rescales)


def _calibrations(graph: Graph, target: Target) -> list[Calibration]:
    """List the calibration and, for per-tensor weight scales, variants with equalized weights."""
    calibration, samples = graph.float_runs.calibration, graph.float_runs.samples
    calibrations = [calibration]
    is_per_tensor = not (graph.options.per_channel and target.capabilities.per_channel)
    for proposal in calibration.proposals:
        if is_per_tensor and proposal.for_per_tensor_weights:
            equalized = with_rescales(calibration, proposal.entries, samples)
            equalized = with_sensitivities(equalized, samples)
            calibrations.append(dataclasses.replace(equalized, proposals=calibration.proposals))
    return calibrations


def _estimate(
    calibration: Calibration, target: Target, options: QuantizeOptions, goal: Goal
) -> Tradeoff:
    """Plan by the first time table. If the result is slow by any table, plan in other ways."""
    first, *others = target.time_tables(options)
    costs = CostModel(calibration, target, options, first)
    by_table = [costs, *map(costs.by_table, others)]
    solve = functools.partial(_solve, calibration, target, goal, by_table)
    if goal.avoids_integers:
        return solve(costs, -DECISIVE_PENALTY)

    is_tiny = costs.problem({}).is_tiny
    best = solve(costs, TINY_MODEL_PENALTY if is_tiny else 0.0)
    if options.asks_for_integers and target.capabilities.unpacks_weights and not is_tiny:
        is_static = any(best.predicted.choice[name] == "integer" for name in costs.layer_names)
        return best if is_static else solve(costs, DECISIVE_PENALTY)

    # With no penalty, the solver gives a layer weights only wherever its integers don't pay. A tiny
    # model first tries smaller penalties, which keep the integers that cost it little.
    attempts = [(costs, TINY_MODEL_PENALTY * share) for share in (1 / 2, 1 / 4, 0) if is_tiny]
    for attempt in (*attempts, *((other, 0.0) for other in by_table[1:])):
        if goal.keeps_float_speed and any(best.shortfalls(goal)):
            best = min(best, solve(*attempt), key=lambda tradeoff: tradeoff.shortfalls(goal))
    return best


def _solve(
    calibration: Calibration,
    target: Target,
    goal: Goal,
    by_table: list[CostModel],
    costs: CostModel,
    penalty: float,
) -> Tradeoff:
    problems: dict[tuple[RescaleOffer, ...], Problem] = {}

    def cached_problem(rescales: tuple[RescaleOffer, ...]) -> Problem:
        if rescales not in problems:
            problems[rescales] = problem_with(costs, rescales, penalty)
        return problems[rescales]

    plain = cached_problem(())
    offers = rescale_offers(calibration, costs, target, costs.table, plain.is_tiny)
    frontier = Frontier(lambda weight: cached_problem(worthwhile(offers, plain.rates(weight))))
    # The time that trimming saves may be spent on fidelity, as the model is then still no slower.
    won = math.log1p(costs.rewrites.trimmed / plain.time_unit)
    goal = dataclasses.replace(goal, max_extra_time=goal.max_extra_time + won)
    predicted = frontier.predicted_for(goal)

    # Changing the rescales takes another pass over the samples, so they are fixed from here on.
    assumed = next(key for key, problem in problems.items() if problem is predicted.problem)
    chosen = chosen_for(predicted, offers, assumed)
    problem = cached_problem(chosen)
    entries = [entry for offer in chosen for entry in offer.proposal.entries]
    frontier, predicted = Frontier(lambda _: problem), problem.solution(predicted.choice)
    speeds = [
        Speed(c, chosen, problem if c is costs else problem_with(c, chosen)) for c in by_table
    ]
    if goal.min_speedup:
        predicted = within_budget(frontier, speeds, goal.min_speedup)
    here = next((s for s in speeds if s.table is target.backend.runtime().times), speeds[0])
    return Tradeoff(
        calibration, entries, costs, effects_of(chosen), frontier, predicted, speeds, here
    )
