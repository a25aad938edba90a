"""Raise the weight on error where a model turns out to be under the floor.

Sensitivity is a slope. It misses what a large error does, such as the logarithm of a value that
was rounded to zero.
"""

import logging
import math
from collections.abc import Callable

import onnx_ir as ir

from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.evaluation.fidelity import FLOOR_DB
from ptqflow.quantizer.costs.solver import Solution
from ptqflow.quantizer.selection.holdout import SPREAD_DB, Judge, independent_samples
from ptqflow.quantizer.selection.placer import MAX_WEIGHT, Placer

log = logging.getLogger(__name__)

WEIGHT_STEP = 4
# A step may cost far more time than it must. It is bisected down to this share of the time.
SMALL_OVERSHOOT = 0.1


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
    """A plan that is safely over the floor on the held-out samples, if this one is not."""
    if options.has_budget or options.budget_speedup or not options.has_priced_ranges:
        return None
    measured, predicted = judge.sqnr_db(model, plan), solution.cost.sqnr_db
    safe_db = FLOOR_DB + SPREAD_DB / math.sqrt(independent_samples(judge.reference.samples))
    if measured >= safe_db or judge.follows_decision(model, plan):
        return None
    # Refining is slow, so it is tried only where a gain like this plan's would be enough.
    gain = max(0.0, measured - judge.sqnr_db(model, unrefined(solution)))

    def clearing(candidate: Solution, least_db: float) -> tuple[Plan, Solution] | None:
        if not candidate.quantizes or judge.sqnr_db(model, unrefined(candidate)) + gain < least_db:
            return None
        fitted = refined(candidate)
        return (fitted, candidate) if judge.sqnr_db(model, fitted) >= least_db else None

    found, weight = None, solution.error_weight
    least_db = FLOOR_DB if measured < FLOOR_DB else safe_db
    while not found:
        if (weight := WEIGHT_STEP * weight) > MAX_WEIGHT:
            return None
        last, solution = solution, placer.solve(weight)
        found = clearing(solution, least_db) if solution.choice != last.choice else None
    low, high = last.cost.expense, solution.cost.expense
    while high - low > SMALL_OVERSHOOT:
        between = placer.within(middle := (low + high) / 2)
        if between.choice != last.choice and (faster := clearing(between, safe_db)):
            found, high = faster, min(middle, between.cost.expense)
        else:
            low = middle
    log.info(
        "Held-out samples have %.1f dB, where %.1f were predicted: keeping more in float.",
        measured,
        predicted,
    )
    return found
