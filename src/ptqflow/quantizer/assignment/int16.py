"""Choose the integer nodes that run in 16 bits, on a target that mixes 8 and 16."""

import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.operators import fused_patterns
from ptqflow.backends.schemes import static_precisions
from ptqflow.backends.target import Target
from ptqflow.core.plan import STATIC, Assignment, Decision
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import layers_of


def assign_int16(
    graph: ir.Graph,
    assignment: Assignment,
    solved: Assignment,
    target: Target,
    settings: NodeSettings,
) -> Assignment:
    """Widen the nodes that the solver or the user picks, and those in the same kernel."""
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
        # A node that the solver has not seen was added by a rescale. It helps only if it gets its
        # input before that is rounded to 8 bits.
        is_rescale = bool(solved) and not settings.is_fixed(node) and node not in kernel_of
        return is_rescale and any(map(has_over_8_bits, roles.data_inputs(node)))

    for node in graph:
        may_widen = "integer16" in static_precisions(target, settings.options(node))
        if may_widen and assignment[edit.name(node)].precision == "integer" and needs_16_bits(node):
            for name in map(edit.name, kernel_of.get(node, [node])):
                widened[name] = Decision("integer16", assignment[name].reason)
    return widened
