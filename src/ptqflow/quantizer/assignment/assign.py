"""Give every node a precision, and the reason for it.

The solver (`costs/solver.py`) chooses each layer's precision, and which nodes between the layers
are better left float. The target's back end then derives the remaining nodes from their neighbours.
"""

import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.operators import fused_patterns
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics, sizes_of
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import STATIC, Assignment, Decision
from ptqflow.graph import edit, roles
from ptqflow.graph.constants import computed_constants
from ptqflow.graph.layer import layers_of
from ptqflow.graph.patterns import find_patterns
from ptqflow.quantizer.assignment.half import assign_half
from ptqflow.quantizer.assignment.layers import FRONT_END, assign_constants, preferred_precision
from ptqflow.quantizer.assignment.obstacles import node_obstacle, pattern_stays_float


def assign(
    model: ir.Model,
    target: Target,
    options: QuantizeOptions,
    statistics: Statistics | None = None,
    solved: Assignment | None = None,
) -> Assignment:
    """Extend the solver's choices, `solved`, to every node. Without `solved`, prefer integers."""
    settings, solved = NodeSettings(model.graph, target, options), solved or {}
    # First decide between integers and floats. The bit width comes last.
    solved_8bit = {
        name: Decision("integer", decision.reason) if decision.precision in STATIC else decision
        for name, decision in solved.items()
    }
    assignment = _assign_integers(settings, statistics, solved_8bit)
    assignment |= assign_constants(assignment, solved, settings)
    return assignment | _assign_int16(assignment, solved, settings)


def _assign_integers(
    settings: NodeSettings, statistics: Statistics | None, solved: Assignment
) -> Assignment:
    layers = layers_of(settings.graph)
    preferred = {x.name: preferred_precision(x, settings, statistics or {}) for x in layers}
    # Nodes that decode box coordinates stay float, unless `_assign_int16` can give them 16 bits.
    can_widen = {node.name for node in settings.graph if settings.allows_16_bits(node)}
    reasons = {name: why for name, why in settings.coordinates.items() if name not in can_widen}
    left_out = settings.target.backend.left_out(settings.graph, statistics or {})
    reasons |= settings.excluded() | {edit.name(node): why for node, why in left_out.items()}
    decided = preferred | {name: Decision("float", why) for name, why in reasons.items()}
    decided |= {name: decision for name, decision in solved.items() if name in preferred}
    decided |= _kept_integer(decided, solved, settings)
    assignment = _complete(decided, settings, statistics)
    # Apply the solver's float choices only to nodes that would otherwise be integer. A node that is
    # float anyway keeps the back end's reason, such as "its input is float", which says more.
    overruled = {
        name: decision
        for name, decision in solved.items()
        if decision.precision == "float" and assignment[name].precision == "integer"
    }
    return _complete(decided | overruled, settings, statistics) if overruled else assignment


def _kept_integer(decided: Assignment, solved: Assignment, settings: NodeSettings) -> Assignment:
    """Keep the solver's integer choice for each node whose inputs are all quantized already.

    Otherwise the back end could make such a node float when no integer layer reads its result.
    """
    kept: Assignment = {}
    quantized: set[ir.Value] = set()
    for node in settings.graph:
        name = edit.name(node)
        decision = decided.get(name) or solved.get(name)
        if decision is None or decision.precision != "integer":
            continue
        if name not in decided and quantized.issuperset(roles.data_inputs(node)):
            kept[name] = decision
        if name in decided or name in kept:
            quantized.update(settings.quantizers[node].outputs)
    return kept


def _complete(
    decided: Assignment, settings: NodeSettings, statistics: Statistics | None
) -> Assignment:
    """Give the remaining nodes a precision. `decided` must already have every layer."""
    graph = settings.graph
    decided = decided | _must_be_float(decided, settings, statistics)
    assignment = settings.target.backend.propagate(graph, decided, sizes_of(statistics))
    for layer in layers_of(graph):
        if layer.bias_add is not None:
            is_integer = assignment[layer.name].precision == "integer"
            assignment[edit.name(layer.bias_add)] = Decision(
                "integer" if is_integer and settings.quantizers[layer.node].outputs else "float",
                f"the bias of {layer.name}",
            )
    assignment |= assign_half(assignment, settings, statistics or {})
    for match in find_patterns(graph):
        for name in map(edit.name, match.nodes):
            precision, reason = assignment[name]
            assignment[name] = Decision(precision, f"{match.name}: {reason}")
    return assignment


def _must_be_float(
    decided: Assignment, settings: NodeSettings, statistics: Statistics | None
) -> Assignment:
    """Find the undecided nodes that are float whatever their neighbours do."""
    graph, operators = settings.graph, settings.target.operators

    def is_kept_float(node: ir.Node) -> bool:
        decision = decided.get(edit.name(node))
        is_decided_float = decision is not None and decision.precision != "integer"
        return (
            is_decided_float or node in settings.front_end or settings.options(node).mode == "float"
        )

    stay_float = (m for m in find_patterns(graph) if pattern_stays_float(m, operators, statistics))
    in_float_pattern = {node for match in stay_float for node in match.nodes}
    fused: set[ir.Node] = set()
    for match in fused_patterns(graph, operators):
        fused.update(match.nodes)
        if any(map(is_kept_float, match.nodes)):
            in_float_pattern.update(match.nodes)

    floats, computed = Assignment(), computed_constants(graph)
    for node in graph:
        if (name := edit.name(node)) in decided:
            continue
        if settings.options(node).mode == "float":
            floats[name] = Decision("float", "its mode is float")
        elif node in settings.front_end:
            floats[name] = Decision("float", FRONT_END)
        elif computed.issuperset(node.outputs):
            floats[name] = Decision("float", "it computes a constant")
        # A pattern such as LayerNorm stays float as a whole. The user may override that for a node
        # by setting its mode, unless the target runs the pattern as one fused kernel.
        elif node in in_float_pattern and (node in fused or not settings.has_own_mode(node)):
            floats[name] = Decision("float", "in floating point as a whole")
        elif node not in fused and (reason := node_obstacle(node, operators, statistics)):
            floats[name] = Decision("float", reason)
    return floats


def _assign_int16(assignment: Assignment, solved: Assignment, settings: NodeSettings) -> Assignment:
    """Give 16 bits to the integer nodes that need them, and to the nodes fused with those."""
    graph, target = settings.graph, settings.target
    if target.capabilities.int16_dtype is None:
        return {}
    kernels = [match.nodes for match in fused_patterns(graph, target.operators)]
    kernels += [(layer.node, layer.bias_add) for layer in layers_of(graph) if layer.bias_add]
    kernel_of = {node: nodes for nodes in kernels for node in nodes}
    widened: Assignment = {}

    def has_over_8_bits(value: ir.Value) -> bool:
        if (producer := value.producer()) is None:
            return False
        name = edit.name(producer)
        return name in widened or assignment[name].precision not in STATIC

    def needs_16_bits(node: ir.Node) -> bool:
        name = edit.name(node)
        if settings.options(node).has_wide_activations or name in settings.coordinates:
            return True
        if name in solved:
            return solved[name].precision == "integer16"
        # A node that the solver never saw was added later to shrink outliers, like SmoothQuant's
        # Mul. If its input has over 8 bits, the node gets 16, so that the outliers shrink before
        # they are rounded to 8 bits.
        is_rescale = bool(solved) and not settings.is_fixed(node) and node not in kernel_of
        return is_rescale and any(map(has_over_8_bits, roles.data_inputs(node)))

    for node in graph:
        is_integer = assignment[edit.name(node)].precision == "integer"
        if is_integer and settings.allows_16_bits(node) and needs_16_bits(node):
            for name in map(edit.name, kernel_of.get(node, [node])):
                widened[name] = Decision("integer16", assignment[name].reason)
    return widened
