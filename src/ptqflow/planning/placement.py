"""Give every node a precision, and the reason for it.

Layers are decided first. The nodes between them follow by the target's rules.
"""

from collections.abc import Mapping

import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit
from ptqflow.graph.layer import layers_of
from ptqflow.graph.patterns import find_patterns
from ptqflow.planning.costs import Costs
from ptqflow.planning.half import place_half
from ptqflow.planning.islands import losing_layers
from ptqflow.planning.joined import spare_joined_outputs
from ptqflow.planning.layer_rules import place_layers
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Decision, Placement
from ptqflow.planning.recurrent import place_lstm
from ptqflow.planning.selection import Selection
from ptqflow.planning.target import Target


def place(
    model: ir.Model,
    target: Target,
    options: QuantizeOptions,
    statistics: Statistics | None = None,
    keep_float: Mapping[str, str] | None = None,
) -> Placement:
    """`keep_float` maps further node names to the reason that they stay float."""
    graph, selection = model.graph, Selection(model.graph, options)
    barred = selection.ruled_out() | dict(keep_float or {})
    decided = place_layers(graph, layers_of(graph), target, selection, statistics)
    decided |= spare_joined_outputs(graph, decided, target, selection, statistics or {})
    decided |= {name: Decision("float", reason) for name, reason in barred.items()}
    if target.uses_cpu_guards:
        decided |= settled_nodes(graph, decided, target, selection, statistics)
        decided |= _losing(graph, decided, target, selection, Costs(statistics))
    return complete(model, decided, target, selection, statistics)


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
    placement = target.propagate(graph, decided, Costs(statistics).size)
    for layer in layers_of(graph):
        if layer.bias_add is not None:
            rounds = placement[layer.name].precision == "integer" and target.gives_codes(layer.node)
            placement[edit.name(layer.bias_add)] = Decision(
                "integer" if rounds else "float", f"the bias of {layer.name}"
            )
    placement |= place_half(model, placement, selection, statistics or {})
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
    for node in graph:
        if (name := edit.name(node)) in decided:
            continue
        own = selection.options(node)
        if edit.kind(node) == "LSTM":
            settled[name] = place_lstm(node, own)
        elif own.mode == "float":
            settled[name] = Decision("float", "its mode is float")
        elif node in whole and not selection.has_own_mode(node):
            settled[name] = Decision("float", "in floating point as a whole")
        elif reason := target.obstacle(node, statistics):
            settled[name] = Decision("float", reason)
    return settled


def _losing(
    graph: ir.Graph, decided: Placement, target: Target, selection: Selection, costs: Costs
) -> Placement:
    losing = losing_layers(graph, target.propagate(graph, decided, costs.size), target, costs)
    reason = "converting to and from integers here would cost more time than it saves"
    return {x.name: Decision("float", reason) for x in losing if not selection.is_fixed(x.node)}
