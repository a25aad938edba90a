"""Raise the weight on error where a model turns out to be under the floor.

Sensitivity is a slope. It misses what a large error does, such as the logarithm of a value that
was rounded to zero.
"""

import logging
from collections.abc import Callable

import onnx_ir as ir

from ptqflow.evaluation.fidelity import FLOOR_DB
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Plan
from ptqflow.planning.solver import Solution
from ptqflow.search.holdout import Judge
from ptqflow.search.placer import MOST_WEIGHT, Placer

log = logging.getLogger(__name__)

WEIGHT_STEP = 4


def more_careful_solution(
    placer: Placer,
    solution: Solution,
    model: ir.Model,
    plan: Plan,
    unrefined: Callable[[Solution], Plan],
    refined: Callable[[Solution], Plan],
    options: QuantizeOptions,
    judge: Judge,
) -> tuple[Plan, Solution] | None:
    """The first that is over the floor on the held-out samples, if the plan is under it."""
    if options.has_budget or options.budget_speedup or not options.has_priced_ranges:
        return None
    measured, predicted = judge.sqnr_db(model, plan), solution.price.sqnr_db
    if measured >= FLOOR_DB or judge.follows_decision(model, plan):
        return None
    # Refining is slow, so it is tried only where a gain like this plan's would be enough.
    gain = max(0.0, measured - judge.sqnr_db(model, unrefined(solution)))
    weight = solution.error_weight
    while (weight := WEIGHT_STEP * weight) <= MOST_WEIGHT:
        last, solution = solution, placer.solve(weight)
        is_new = solution.quantizes and solution.choice != last.choice
        if not is_new or judge.sqnr_db(model, unrefined(solution)) + gain < FLOOR_DB:
            continue
        if judge.sqnr_db(model, plan := refined(solution)) >= FLOOR_DB:
            log.info(
                "Held-out samples have %.1f dB, where %.1f were predicted: keeping more in float.",
                measured,
                predicted,
            )
            return plan, solution
    return None
