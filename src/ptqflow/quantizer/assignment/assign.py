"""Give every node a precision, and the reason for it.

The solver decides the layers, and which nodes between them are better left float. The others follow
by the target's rules.
"""

import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics, sizes_of
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import STATIC, Assignment, Decision
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import layers_of
from ptqflow.graph.patterns import find_patterns
from ptqflow.quantizer.assignment.constants import assign_constants
from ptqflow.quantizer.assignment.half import assign_half
from ptqflow.quantizer.assignment.int16 import assign_int16
from ptqflow.quantizer.assignment.layers import preferred


def assign(
    model: ir.Model,
    target: Target,
    options: QuantizeOptions,
    statistics: Statistics | None = None,
    solved: Assignment | None = None,
) -> Assignment:
    """With nothing `solved`, as much is integer as the target and the settings allow."""
    node_settings, solved = NodeSettings(model.graph, options), solved or {}
    of_one_width = {
        name: Decision("integer", own.reason) if own.precision in STATIC else own
        for name, own in solved.items()
    }
    assignment = _assign(model, target, node_settings, statistics, of_one_width)
    assignment |= assign_constants(model.graph, assignment, solved, target, node_settings)
    return assignment | assign_int16(model.graph, assignment, solved, target, node_settings)


def _assign(
    model: ir.Model,
    target: Target,
    node_settings: NodeSettings,
    statistics: Statistics | None,
    solved: Assignment,
) -> Assignment:
    graph = model.graph
    layers = {x.name: x for x in layers_of(graph)}
    decided = {
        n: preferred(x, target, node_settings.options(x.node), statistics)
        for n, x in layers.items()
    }
    # A target with 16-bit integers computes coordinates in those: see `place_wide`.
    wide = {
        n.name for n in graph if "integer16" in target.static_precisions(node_settings.options(n))
    }
    left_out = {name: why for name, why in node_settings.coordinates.items() if name not in wide}
    decided |= {
        n: Decision("float", why) for n, why in (left_out | node_settings.excluded()).items()
    }
    decided |= {name: own for name, own in solved.items() if name in layers}
    decided |= _kept_on_codes(graph, decided, solved, target)
    followed = complete(model, decided, target, node_settings, statistics)
    # The target's own reason for a float node says more than a price.
    kept_float = {
        name: own
        for name, own in solved.items()
        if own.precision == "float" and followed[name].precision == "integer"
    }
    if not kept_float:
        return followed
    return complete(model, decided | kept_float, target, node_settings, statistics)


def _kept_on_codes(
    graph: ir.Graph, layers: Assignment, solved: Assignment, target: Target
) -> Assignment:
    """The nodes that the solver has integer because codes reach them, wherever their results go."""
    kept: Assignment = {}
    coded: set[ir.Value] = set()
    for node in graph:
        name = edit.name(node)
        decision = layers.get(name) or solved.get(name)
        if decision is None or decision.precision != "integer":
            continue
        if name not in layers and coded.issuperset(roles.data_inputs(node)):
            kept[name] = decision
        if (name in layers or name in kept) and target.gives_codes(node):
            coded.update(node.outputs)
    return kept


def complete(
    model: ir.Model,
    decided: Assignment,
    target: Target,
    node_settings: NodeSettings,
    statistics: Statistics | None,
) -> Assignment:
    """The whole placement, from every layer's decision and any nodes that must stay float."""
    graph = model.graph
    decided = decided | settled_nodes(graph, decided, target, node_settings, statistics)
    assignment = target.propagate(graph, decided, sizes_of(statistics))
    for layer in layers_of(graph):
        if layer.bias_add is not None:
            rounds = assignment[layer.name].precision == "integer" and target.gives_codes(
                layer.node
            )
            assignment[edit.name(layer.bias_add)] = Decision(
                "integer" if rounds else "float", f"the bias of {layer.name}"
            )
    assignment |= assign_half(model, assignment, target, node_settings, statistics or {})
    for match in find_patterns(graph):
        for name in map(edit.name, match.nodes):
            precision, reason = assignment[name]
            assignment[name] = Decision(precision, f"{match.name}: {reason}")
    return assignment


def settled_nodes(
    graph: ir.Graph,
    decided: Assignment,
    target: Target,
    node_settings: NodeSettings,
    statistics: Statistics | None,
) -> Assignment:
    """Of the nodes not yet decided, those that no neighbour sways. The rest may be integer."""
    settled: Assignment = {}
    in_float = (m for m in find_patterns(graph) if target.keeps_float(m, statistics))
    whole = {node for match in in_float for node in match.nodes}
    fused = set[ir.Node]()
    for match in target.fused_patterns(graph):
        is_barred = any(
            decided.get(edit.name(n), ("integer",))[0] != "integer"
            or node_settings.options(n).mode == "float"
            for n in match.nodes
        )
        fused.update(match.nodes)
        whole.update(match.nodes if is_barred else ())
    for node in graph:
        if (name := edit.name(node)) in decided:
            continue
        own = node_settings.options(node)
        if own.mode == "float":
            settled[name] = Decision("float", "its mode is float")
        elif node in whole and (node in fused or not node_settings.has_own_mode(node)):
            settled[name] = Decision("float", "in floating point as a whole")
        elif node not in fused and (reason := target.obstacle(node, statistics)):
            settled[name] = Decision("float", reason)
    return settled
