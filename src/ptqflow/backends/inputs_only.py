"""The back end for compilers that fuse a layer with the nodes after it, up to the next quantizer.

Quantizers go only on the inputs of layers and MatMuls, and on the skip input of a residual Add.
Without a quantizer on the skip input, the compiler would not fuse the Add into its Conv.
"""

import onnx_ir as ir

from ptqflow.backends.backend import Backend, Quantizers, Size
from ptqflow.backends.operators import Operators, PatternRule, names
from ptqflow.core.plan import Assignment, Decision
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer, layer_upstream

OPERATORS = Operators(
    kernels=names("Add MatMul"),
    patterns=dict.fromkeys(("SiLU", "hard-swish", "GELU", "LayerNorm"), PatternRule.FLOAT),
)


class InputsOnly(Backend):
    plans_data_movement = False

    def propagate(self, graph: ir.Graph, decided: Assignment, size: Size) -> Assignment:
        assignment = {}
        for node in graph:
            conv = _residual_conv(node)
            if conv and decided[conv.name].precision == "integer":
                decision = Decision("integer", f"the residual of {conv.name}")
            elif edit.kind(node) == "MatMul":
                decision = Decision("integer", "has an integer kernel")
            else:
                decision = Decision("float", "the runtime decides whether to quantize it")
            assignment[edit.name(node)] = decided.get(edit.name(node), decision)
        return assignment

    def quantizers(self, graph: ir.Graph) -> dict[ir.Node, Quantizers]:
        by_node = super().quantizers(graph)
        for node, quantizers in by_node.items():
            quantizers.outputs = []
            if conv := _residual_conv(node):
                quantizers.inputs = [edit.other_operand(node, conv.output)]
                quantizers.fused_into = conv.node
        return by_node


def _residual_conv(node: ir.Node) -> Layer | None:
    """If `node` is Add(Conv(x), skip), return the Conv."""
    sources = edit.activations(node) if edit.kind(node) == "Add" else []
    layers = [layer_upstream(value) for value in sources if edit.only_consumer(value) is node]
    convs = [layer for layer in layers if layer and layer.is_conv]
    if len(sources) != 2 or not convs:
        return None
    # Of two Convs, take the main path's. The skip path's Conv reads a tensor that has more uses.
    return min(convs, key=lambda layer: len(layer.input.uses()))
