"""The main path. The pipeline, the command and the library all quantize through this function."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ptqflow.backends.target import Target
from ptqflow.backends.targets import TARGETS
from ptqflow.core.goal import Goal
from ptqflow.quantizer.costs.tradeoff import estimate_tradeoff
from ptqflow.quantizer.graphs import Graph, Planned
from ptqflow.quantizer.preparation import calibrate_graph, normalize_graph
from ptqflow.quantizer.result import Quantized, verify_result, write_result
from ptqflow.quantizer.rules_only import plan_by_rules
from ptqflow.quantizer.selection.evaluator import Evaluator
from ptqflow.quantizer.selection.findings import with_findings
from ptqflow.quantizer.selection.goal import make_goal
from ptqflow.quantizer.selection.select import select
from ptqflow.quantizer.selection.trials import TrialRunner
from ptqflow.quantizer.several import divided
from ptqflow.quantizer.subgraphs import errors_naming, record_subgraphs, share_weights
from ptqflow.quantizer.summary import check_quantized
from ptqflow.tasks.task import Task
from ptqflow.utils.garbage import rare_collections
from ptqflow.utils.progress import each_graph, step


@rare_collections()
def quantize(
    graphs: Mapping[str, Graph], target: Target, task: Task[Any] | None = None
) -> dict[str, Quantized]:
    """Quantize each named graph for a target. `task` scores the labels, for `budget_drop`."""
    results = {}
    for name, graph in each_graph(graphs):
        with errors_naming(graph):
            # Rewrite the float graph into one standard form, then measure the range of each
            # activation and how much error its rounding would add to the outputs.
            graph = calibrate_graph(normalize_graph(graph, target), target)

            if graph.has_choices:
                step("Choosing precisions")
                evaluator = Evaluator(graph, task)
                planned = _plan(graph, target, make_goal(graph, target, evaluator), evaluator)
            else:
                planned = plan_by_rules(graph, target)

            # The subgraphs of If, Loop and Scan take the same path, on inputs recorded for them.
            planned = share_weights(graph, planned)
            subgraphs = quantize(record_subgraphs(graph, planned), target)

            # Write the plan as Q/DQ nodes, and run the whole model on held-out samples.
            step("Verifying")
            result = write_result(planned, subgraphs)
            results[name] = result if graph.parent else verify_result(result, graph, target, task)
    return results


def _plan(graph: Graph, target: Target, goal: Goal, evaluator: Evaluator) -> Planned:
    # Predict the time and error of every precision of every node. The best mixes form a frontier,
    # from the fastest to the most faithful.
    tradeoff = estimate_tradeoff(graph, target, goal)
    # A trial turns one solution into a plan (assign, fit, refine) and measures it.
    trials = TrialRunner(graph, target, tradeoff, evaluator)
    selection = select(tradeoff.frontier, tradeoff.predicted, goal, graph.options, trials.run)
    # The trials may give up so much speed for fidelity that the remaining integers don't pay.
    is_slower = tradeoff.count_slower(selection.best.candidate.solution, goal)
    if is_slower and not (goal.is_budget or goal.avoids_integers):
        return _plan(graph, target, replace(goal, avoids_integers=True), evaluator)
    return with_findings(selection, tradeoff, graph)


def quantize_model(
    graphs: Mapping[str, Graph], target: str, task: Task[Any] | None = None
) -> dict[str, Quantized]:
    """Quantize the graphs of one model, which all start with the user's settings."""
    # A task scores the outputs of a whole pipeline, which none of several graphs gives.
    results = quantize(divided(graphs), TARGETS[target], task if len(graphs) == 1 else None)
    check_quantized((result.planned, result.plan.variant) for result in results.values())
    return results
