"""Give every node a precision, and the reason for it.

The solver decides the layers, and which nodes between them are better left float. The others follow
by the target's rules.
"""

import onnx_ir as ir

from ptqflow.calibration.result import Statistics, sizes_of
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import layers_of
from ptqflow.graph.patterns import find_patterns
from ptqflow.planning.constants import place_constants
from ptqflow.planning.half import place_half
from ptqflow.planning.layer_rules import preferred
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import STATIC, Decision, Placement
from ptqflow.planning.selection import Selection
from ptqflow.planning.target import Target
from ptqflow.planning.widths import place_wide


def place(
    model: ir.Model,
    target: Target,
    options: QuantizeOptions,
    statistics: Statistics | None = None,
    solved: Placement | None = None,
) -> Placement:
    """With nothing `solved`, as much is integer as the target and the settings allow."""
    selection, solved = Selection(model.graph, options), solved or {}
    of_one_width = {
        name: Decision("integer", own.reason) if own.precision in STATIC else own
        for name, own in solved.items()
    }
    placement = _place(model, target, selection, statistics, of_one_width)
    placement |= place_constants(model.graph, placement, solved, target, selection)
    return placement | place_wide(model.graph, placement, solved, target, selection)


def _place(
    model: ir.Model,
    target: Target,
    selection: Selection,
    statistics: Statistics | None,
    solved: Placement,
) -> Placement:
    graph = model.graph
    layers = {x.name: x for x in layers_of(graph)}
    decided = {
        n: preferred(x, target, selection.options(x.node), statistics) for n, x in layers.items()
    }
    # A target with 16-bit integers computes coordinates in those: see `place_wide`.
    wide = {n.name for n in graph if "integer16" in target.static_precisions(selection.options(n))}
    left_out = {name: why for name, why in selection.coordinates.items() if name not in wide}
    decided |= {n: Decision("float", why) for n, why in (left_out | selection.excluded()).items()}
    decided |= {name: own for name, own in solved.items() if name in layers}
    decided |= _kept_on_codes(graph, decided, solved, target)
    followed = complete(model, decided, target, selection, statistics)
    # The target's own reason for a float node says more than a price.
    kept_float = {
        name: own
        for name, own in solved.items()
        if own.precision == "float" and followed[name].precision == "integer"
    }
    if not kept_float:
        return followed
    return complete(model, decided | kept_float, target, selection, statistics)


def _kept_on_codes(
    graph: ir.Graph, layers: Placement, solved: Placement, target: Target
) -> Placement:
    """The nodes that the solver has integer because codes reach them, wherever their results go."""
    kept: Placement = {}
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
    decided: Placement,
    target: Target,
    selection: Selection,
    statistics: Statistics | None,
) -> Placement:
    """The whole placement, from every layer's decision and any nodes that must stay float."""
    graph = model.graph
    decided = decided | settled_nodes(graph, decided, target, selection, statistics)
    placement = target.propagate(graph, decided, sizes_of(statistics))
    for layer in layers_of(graph):
        if layer.bias_add is not None:
            rounds = placement[layer.name].precision == "integer" and target.gives_codes(layer.node)
            placement[edit.name(layer.bias_add)] = Decision(
                "integer" if rounds else "float", f"the bias of {layer.name}"
            )
    placement |= place_half(model, placement, target, selection, statistics or {})
    for match in find_patterns(graph):
        for name in map(edit.name, match.nodes):
            precision, reason = placement[name]
            placement[name] = Decision(precision, f"{match.name}: {reason}")
    return placement


def settled_nodes(
    graph: ir.Graph,
    decided: Placement,
    target: Target,
    selection: Selection,
    statistics: Statistics | None,
) -> Placement:
    """Of the nodes not yet decided, those that no neighbour sways. The rest may be integer."""
    settled: Placement = {}
    in_float = (m for m in find_patterns(graph) if target.keeps_float(m, statistics))
    whole = {node for match in in_float for node in match.nodes}
    fused = set[ir.Node]()
    for match in target.fused_patterns(graph):
        is_barred = any(
            decided.get(edit.name(n), ("integer",))[0] != "integer"
            or selection.options(n).mode == "float"
            for n in match.nodes
        )
        fused.update(match.nodes)
        whole.update(match.nodes if is_barred else ())
    for node in graph:
        if (name := edit.name(node)) in decided:
            continue
        own = selection.options(node)
        if own.mode == "float":
            settled[name] = Decision("float", "its mode is float")
        elif node in whole and (node in fused or not selection.has_own_mode(node)):
            settled[name] = Decision("float", "in floating point as a whole")
        elif node not in fused and (reason := target.obstacle(node, statistics)):
            settled[name] = Decision("float", reason)
    return settled
