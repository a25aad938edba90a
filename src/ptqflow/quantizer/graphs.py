"""The steps for one graph: a model's main one, or a body that was lifted out of it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.core.ranges import Method
from ptqflow.data.samples import Samples
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.quantizer.costs.solver import Solution
from ptqflow.quantizer.fitting.fit import fit
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.masks.ranges import with_masks
from ptqflow.quantizer.refinement.sequence import refine
from ptqflow.quantizer.refinement.solve import Techniques
from ptqflow.quantizer.selection.best import Variant
from ptqflow.quantizer.selection.careful import more_careful_solution
from ptqflow.quantizer.selection.goals import Search
from ptqflow.quantizer.selection.holdout import Judge, Splits, long_enough
from ptqflow.quantizer.selection.outlook import Forecast
from ptqflow.quantizer.selection.placer import best_placer
from ptqflow.quantizer.selection.plain import better_plain_plan
from ptqflow.quantizer.shared_weights import Given, with_shared_weights
from ptqflow.tasks.task import Task
from ptqflow.utils.parallel import single_threaded_blas


@dataclass(frozen=True)
class Planned:
    # As the plan's rescales leave it.
    model: ir.Model
    plan: Plan
    # What any search found, for the summary.
    findings: dict[str, Any] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)
    # By `Subgraph.name`.
    subgraphs: dict[str, "Planned"] = field(default_factory=dict)
    # Of a body: how often it ran for each run of the graph around it, and anything to say of it.
    runs: float = 1.0
    note: str = ""
    # The graph alone as `plan_measured` judged it, which saves emitting it again.
    judged: ir.Model | None = None


def first_fitting(splits: Splits, options: QuantizeOptions) -> Samples | None:
    if options.effort == "fast":
        return None
    return splits.trial_fitting if options.uses_tuning_data else splits.fitting


def plan_without_data(model: ir.Model, target: Target, options: QuantizeOptions) -> Planned:
    return Planned(model, fit(model, assign(model, target, options), {}, target, options))


def plan_measured(
    runs: FloatRuns,
    splits: Splits,
    target: Target,
    options: QuantizeOptions,
    task: Task[Any],
    given: Given,
    is_main: bool = False,
) -> Planned:
    """Cost, rescale, place, fit and refine. Only a search repeats a step."""
    start = runs.calibration
    if not layers_of(start.model.graph) and not constants_of(start.model.graph):
        statistics = with_masks(start.model.graph, start.statistics, target)
        assignment = assign(start.model, target, options, statistics, {})
        plan = fit(start.model, assignment, statistics, target, options)
        return Planned(start.model, plan, {}, statistics)
    judge, undone = Judge(runs.outputs(splits.held_out)), list[Plan]()

    with single_threaded_blas():
        placer = best_placer(start, runs.samples, target, options)
        first = first_fitting(splits, options)
        rescaled = runs.rescaled(placer.calibration, placer.rescales, first)
        model = rescaled.model
        statistics = with_masks(model.graph, rescaled.statistics, target)

        def unrefined(solution: Solution, method: Method = options.method) -> Plan:
            own = dataclasses.replace(options, method=method)
            assignment = assign(model, target, own, statistics, placer.decisions(solution))
            plan = with_shared_weights(
                fit(model, assignment, statistics, target, own, placer.costs.bits), given
            )
            unpacks = placer.unpacks_weights(solution)
            return dataclasses.replace(plan, rescales=rescaled.rescales, unpacks_weights=unpacks)

        def build(variant: Variant, trial: bool) -> Plan:
            plan = unrefined(variant.solution, variant.method)
            if options.effort == "fast" or plan.layers.keys() <= plan.shared:
                return plan
            fitting = splits.trial_fitting if trial else splits.fitting
            references = runs.references(model, fitting, variant.thorough)
            fitted = refine(model, plan, references, Techniques.of(options))
            if judge.is_harmful(model, plan, fitted):
                undone.append(plan)
                return plan
            return fitted

        plan, variant, findings = Search(model, placer, build, splits, options, task).run()
        solution = variant.solution

        def refined(solution: Solution) -> Plan:
            return build(variant._replace(solution=solution), trial=False)

        longer = long_enough(splits.held_out, runs.samples)
        of_floor = judge if longer is splits.held_out else Judge(runs.outputs(longer))
        if careful := more_careful_solution(
            placer, solution, model, plan, unrefined, refined, options, of_floor
        ):
            (plan, solution), findings["error_weight_raised"] = careful, True
        if plain := better_plain_plan(placer, solution, model, plan, target, options, judge):
            model, plan, findings["plain_dynamic"] = placer.calibration.model, plain, True
        else:
            is_refined = options.effort != "fast" and not any(plan is other for other in undone)
            gain_db = judge.gain_db(plan) if is_refined else 0.0
            forecast = Forecast(placer, solution, runs.samples, gain_db)
            findings["predicted"] = forecast.prediction(solution)
            findings |= forecast.outlook() if is_main else {}
        if any(plan is other for other in undone):
            findings["refinement_undone"] = True
    judged = judge.emitted(plan) if is_main else None
    return Planned(model, plan, findings, statistics, judged=judged)
