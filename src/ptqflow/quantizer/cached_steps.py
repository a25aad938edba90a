"""Plan a decoder's cached steps like its first step.

An exported decoder often comes twice, as two files or as the two branches of an If. One graph
starts the KV cache, and the other extends it by a token. On the same text their layers see the same
activations. So the second graph takes the first one's precisions, weights and ranges, and has
nothing to weigh or to refine. It needs few samples, and the two graphs agree.
"""

from dataclasses import replace

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.core.plan import HALF, Decision, Plan
from ptqflow.graph import edit
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.quantizer.fitting.fit import fit
from ptqflow.quantizer.graphs import Graph, Planned
from ptqflow.quantizer.masks.ranges import with_masks
from ptqflow.quantizer.shared_weights import tensors_around, with_shared_weights
from ptqflow.runtime.observe import accumulate


def plan_like_first_step(graph: Graph, first: Plan, target: Target) -> Planned:
    model, options = graph.model, graph.options
    own = graph.runs.calibration.statistics if graph.runs else {}
    seen = {
        edit.name(value): observed
        for layer in layers_of(model.graph)
        for value, observed in zip(
            tensors_around(layer), graph.shared[layer.name].observed, strict=True
        )
        if observed
    }
    statistics = with_masks(model.graph, accumulate([own, seen]), target)

    # The user's settings for a node of this graph alone still hold.
    settings = NodeSettings(model.graph, target, options)
    fixed = {*settings.excluded(), *(node.name for node in model.graph if settings.is_fixed(node))}
    decisions = {
        node: Decision("float" if precision in HALF else precision, "as in the first step")
        for node, precision, *_ in graph.shared.values()
        if node not in fixed
    }
    assignment = assign(model, target, options, statistics, decisions)
    plan = with_shared_weights(fit(model, assignment, statistics, target, options), graph.shared)
    # One token's attention scores are so few that fusing would only add nodes.
    rewrites = tuple(name for name in first.rewrites if name != "fuse attention")
    plan = replace(plan, rewrites=rewrites, unpacks_weights=first.unpacks_weights)
    return Planned(model, plan, statistics=statistics)
