"""Give every node a precision, and the reason for it.

The solver decides the layers, and which nodes between them are better left float. The back end
propagates those decisions to the other nodes.
"""

import onnx_ir as ir

from ptqflow.backends.backend import Quantizers
from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.operators import fused_patterns
from ptqflow.backends.schemes import static_precisions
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
from ptqflow.quantizer.assignment.layers import preferred_precision
from ptqflow.quantizer.assignment.obstacles import node_obstacle, pattern_stays_float


def assign(
    model: ir.Model,
    target: Target,
    options: QuantizeOptions,
    statistics: Statistics | None = None,
    solved: Assignment | None = None,
) -> Assignment:
    """Without `solved`, the solver's choices, as much is integer as the settings allow."""
    settings, solved = NodeSettings(model.graph, options), solved or {}
    # First decide between integers and floats. The bit width comes last.
    solved_8bit = {
        name: Decision("integer", decision.reason) if decision.precision in STATIC else decision
        for name, decision in solved.items()
    }
    assignment = _assign_integers(model, target, settings, statistics, solved_8bit)
    assignment |= assign_constants(model.graph, assignment, solved, target, settings)
    return assignment | assign_int16(model.graph, assignment, solved, target, settings)


def _assign_integers(
    model: ir.Model,
    target: Target,
    settings: NodeSettings,
    statistics: Statistics | None,
    solved: Assignment,
) -> Assignment:
    graph, quantizers = model.graph, target.backend.quantizers(model.graph)
    layers = {layer.name: layer for layer in layers_of(graph)}
    decided = {
        name: preferred_precision(layer, target, settings.options(layer.node), statistics)
        for name, layer in layers.items()
    }
    decided |= _ruled_out(graph, target, settings)
    decided |= {name: decision for name, decision in solved.items() if name in layers}
    decided |= _fed_with_integers(graph, decided, solved, quantizers)
    assignment = _complete(model, decided, target, settings, statistics, quantizers)
    # The solver's float choices are applied only where they change the result. Elsewhere the
    # back end's reason tells the user more than a cost does.
    overruled = {
        name: decision
        for name, decision in solved.items()
        if decision.precision == "float" and assignment[name].precision == "integer"
    }
    if not overruled:
        return assignment
    return _complete(model, decided | overruled, target, settings, statistics, quantizers)


def _ruled_out(graph: ir.Graph, target: Target, settings: NodeSettings) -> Assignment:
    """Keep excluded nodes float, and coordinates too unless `assign_int16` can widen them."""
    can_widen = {
        node.name
        for node in graph
        if "integer16" in static_precisions(target, settings.options(node))
    }
    reasons = {name: why for name, why in settings.coordinates.items() if name not in can_widen}
    return {name: Decision("float", why) for name, why in (reasons | settings.excluded()).items()}


def _fed_with_integers(
    graph: ir.Graph, decided: Assignment, solved: Assignment, quantizers: dict[ir.Node, Quantizers]
) -> Assignment:
    """Keep the solver's integer choice for each node whose inputs are all quantized already.

    Propagation alone could make such a node float, if no integer layer reads its result.
    """
    kept: Assignment = {}
    quantized: set[ir.Value] = set()
    for node in graph:
        name = edit.name(node)
        decision = decided.get(name) or solved.get(name)
        if decision is None or decision.precision != "integer":
            continue
        if name not in decided and quantized.issuperset(roles.data_inputs(node)):
            kept[name] = decision
        if name in decided or name in kept:
            quantized.update(quantizers[node].outputs)
    return kept


def _complete(
    model: ir.Model,
    decided: Assignment,
    target: Target,
    settings: NodeSettings,
    statistics: Statistics | None,
    quantizers: dict[ir.Node, Quantizers],
) -> Assignment:
    """Extend decisions that cover every layer to all nodes."""
    graph = model.graph
    decided = decided | _must_be_float(graph, decided, target, settings, statistics)
    assignment = target.backend.propagate(graph, decided, sizes_of(statistics))
    for layer in layers_of(graph):
        if layer.bias_add is not None:
            is_integer = assignment[layer.name].precision == "integer"
            assignment[edit.name(layer.bias_add)] = Decision(
                "integer" if is_integer and quantizers[layer.node].outputs else "float",
                f"the bias of {layer.name}",
            )
    assignment |= assign_half(model, assignment, target, settings, statistics or {})
    for match in find_patterns(graph):
        for name in map(edit.name, match.nodes):
            precision, reason = assignment[name]
            assignment[name] = Decision(precision, f"{match.name}: {reason}")
    return assignment


def _must_be_float(
    graph: ir.Graph,
    decided: Assignment,
    target: Target,
    settings: NodeSettings,
    statistics: Statistics | None,
) -> Assignment:
    """Find the undecided nodes that are float whatever their neighbours do."""

    def is_kept_float(node: ir.Node) -> bool:
        decision = decided.get(edit.name(node))
        is_decided_float = decision is not None and decision.precision != "integer"
        return is_decided_float or settings.options(node).mode == "float"

    in_float_pattern: set[ir.Node] = set()
    for match in find_patterns(graph):
        if pattern_stays_float(match, target.operators, statistics):
            in_float_pattern.update(match.nodes)
    fused: set[ir.Node] = set()
    for match in fused_patterns(graph, target.operators):
        fused.update(match.nodes)
        if any(map(is_kept_float, match.nodes)):
            in_float_pattern.update(match.nodes)

    floats: Assignment = {}
    for node in graph:
        if (name := edit.name(node)) in decided:
            continue
        if settings.options(node).mode == "float":
            floats[name] = Decision("float", "its mode is float")
        # The user can take a node out of a float pattern, unless one kernel runs the pattern.
        elif node in in_float_pattern and (node in fused or not settings.has_own_mode(node)):
            floats[name] = Decision("float", "in floating point as a whole")
        elif node not in fused and (reason := node_obstacle(node, target.operators, statistics)):
            floats[name] = Decision("float", reason)
    return floats
