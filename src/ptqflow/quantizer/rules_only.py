"""Plan a graph that has no samples or no weights: by the target's rules, without the solver."""

import dataclasses

from ptqflow.backends.target import Target
from ptqflow.core.options import Mode, QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.quantizer.cached_steps import plan_like_first_step
from ptqflow.quantizer.fitting.fit import fit
from ptqflow.quantizer.graphs import Graph, Planned
from ptqflow.quantizer.masks.ranges import with_masks
from ptqflow.quantizer.shared_weights import with_precisions, with_shared_weights


def plan_by_rules(graph: Graph, target: Target) -> Planned:
    model, options = graph.model, graph.options
    if graph.first_step:
        return plan_like_first_step(graph, graph.first_step, target)
    if graph.runs:
        statistics = with_masks(model.graph, graph.runs.calibration.statistics, target)
        assignment = assign(model, target, options, statistics)
        return Planned(model, fit(model, assignment, statistics, target, options), {}, statistics)
    if graph.parent:
        return _plan_subgraph(graph, target, graph.parent.why_no_samples)
    return Planned(model, _round_to_nearest(graph, target, options))


def _round_to_nearest(graph: Graph, target: Target, options: QuantizeOptions) -> Plan:
    return fit(graph.model, assign(graph.model, target, options), {}, target, options)


def _plan_subgraph(graph: Graph, target: Target, why_no_samples: str) -> Planned:
    """Without activation ranges, a subgraph gets integer weights only, or else stays float."""
    options, note = graph.options, ""
    has_weights_mode = "weights" in target.capabilities.modes
    unpacks = target.capabilities.unpacks_weights and options.mode != "weights"
    if options.needs_ranges:
        mode: Mode = "weights" if has_weights_mode else "float"
        outcome = "gets weights only" if has_weights_mode else "stays float"
        note = f"{why_no_samples}, so it {outcome}"
        if mode in target.capabilities.modes:
            options = options.without_ranges(mode)
        else:
            options = dataclasses.replace(options, exclude=("*",))
    elif options.budget_mb:
        # Without samples the weights cannot be ranked, so all get 4 bits to fit the size budget.
        options = dataclasses.replace(options, weight_dtype="int4")
    kept_float = {name: shared for name, shared in graph.shared.items() if shared.weights is None}
    options = with_precisions(options, kept_float, target)
    plan = with_shared_weights(_round_to_nearest(graph, target, options), graph.shared)
    affected = plan.layers if has_weights_mode else plan.assignment
    assignment = {
        name: decision._replace(reason=note) if note and name in affected else decision
        for name, decision in plan.assignment.items()
    }
    block_kernels = plan.block_kernels and not (note and unpacks)
    plan = dataclasses.replace(
        plan, assignment=assignment, unpacks_weights=unpacks, block_kernels=block_kernels
    )
    return Planned(graph.model, plan, note=note)
