"""Choose the integer nodes that compute on 16 bits, for a target that converts between widths."""

import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.core.plan import STATIC, Assignment, Decision
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import layers_of


def assign_int16(
    graph: ir.Graph,
    assignment: Assignment,
    solved: Assignment,
    target: Target,
    node_settings: NodeSettings,
) -> Assignment:
    """The nodes that the solver or the user widens, and those that share a kernel with them."""
    if target.wide_dtype is None:
        return {}
    layers = {layer.node: layer for layer in layers_of(graph)}
    kernels = [match.nodes for match in target.fused_patterns(graph)]
    kernels += [(node, layer.bias_add) for node, layer in layers.items() if layer.bias_add]
    partners = {node: nodes for nodes in kernels for node in nodes}
    wide: Assignment = {}

    def is_fine(value: ir.Value) -> bool:
        name = edit.name(node) if (node := value.producer()) else None
        return name is not None and (name in wide or assignment[name].precision not in STATIC)

    for node in graph:
        name = edit.name(node)
        legal = target.static_precisions(node_settings.options(node))
        if assignment[name].precision != "integer" or "integer16" not in legal:
            continue
        # A node that a rescale added must see its input before 8 bits round it.
        is_added = solved and name not in solved and not node_settings.is_fixed(node)
        if (
            node_settings.options(node).has_wide_activations
            or name in node_settings.coordinates
            or (name in solved and solved[name].precision == "integer16")
            or (is_added and node not in partners and any(map(is_fine, roles.data_inputs(node))))
        ):
            for own in map(edit.name, partners.get(node, [node])):
                wide[own] = Decision("integer16", assignment[own].reason)
    return wide
