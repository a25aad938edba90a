"""Never do worse than plain dynamic quantization."""

import dataclasses
import logging
import math

import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.quantizer.costs.solver import Solution
from ptqflow.quantizer.fitting.fit import fit
from ptqflow.quantizer.selection.holdout import Judge, doubt_db
from ptqflow.quantizer.selection.placer import Placer
from ptqflow.quantizer.selection.tuning import SAME_TIME

log = logging.getLogger(__name__)


def better_plain_plan(
    placer: Placer,
    solution: Solution,
    rescaled: ir.Model,
    solved: Plan,
    target: Target,
    options: QuantizeOptions,
    judge: Judge,
) -> Plan | None:
    """That of mode dynamic and effort fast, if it is as fast as the solution, and more faithful."""
    is_free = options.mode == "auto" and options.allows_dynamic
    is_free = is_free and not (options.operators or options.has_budget)
    if not is_free or "dynamic" not in target.capabilities.modes:
        return None
    plain, calibration = dataclasses.replace(options, mode="dynamic"), placer.calibration
    model, statistics = calibration.model, calibration.statistics
    # Left float, the constants would make it more faithful at several times the size.
    readers = set(map(edit.name, constants_of(model.graph)))
    stored = {name: own for name, own in placer.decisions(solution).items() if name in readers}
    assignment = assign(model, target, plain, statistics, stored)
    precisions = {name: decision.precision for name, decision in assignment.items()}
    is_as_fast = placer.time_of(precisions) <= (1 + SAME_TIME) * solution.cost.time
    if not is_as_fast or "dynamic" not in precisions.values():
        return None
    plan = fit(model, assignment, statistics, target, plain)
    before, after = judge.compare(rescaled, solved), judge.compare(model, plan)
    if after is None:
        return None
    ours, theirs = before.figures["sqnr_db"] if before else -math.inf, after.figures["sqnr_db"]
    if theirs <= ours + (doubt_db(after, before) if before else 0):
        return None
    log.info(
        "Plain dynamic quantization is as fast, and has %.1f dB against %.1f: taking that.",
        theirs,
        ours,
    )
    return dataclasses.replace(plan, rescales=calibration.rescales)
