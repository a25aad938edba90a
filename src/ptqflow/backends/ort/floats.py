"""Keep ONNX Runtime from rounding what a plan leaves in float. A Sum of one input stands between.

1. It would quantize the weights of a float layer that reads dequantized values, per tensor.
2. It would make a MatMulNBits of a float MatMul with integer weights. That kernel rounds its input
   to 8 bits, block by block. With no blocks, one outlier channel would erase all the others.
"""

import onnx_ir as ir

from ptqflow.core.plan import Plan
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.qdq import is_dequantized

INT16, UINT16 = ir.DataType.INT16, ir.DataType.UINT16


def fence_float_layers(editor: edit.Editor, plan: Plan) -> None:
    for layer in layers_of(editor.graph):
        is_static = plan.precision(layer.node) == "integer"
        if not is_static and is_dequantized(layer.input) and _could_fuse(layer, plan):
            fence = editor.apply(layer.node, "Sum", [layer.input], f"{layer.name}_float_input")
            layer.node.replace_input_with(1 - layer.weight_index, fence)


def fence_weight(editor: edit.Editor, layer: Layer, weight: ir.Value, plan: Plan) -> ir.Value:
    if not _would_round_its_input(layer, plan):
        return weight
    return editor.apply(layer.node, "Sum", [weight], f"{layer.name}.float_weight")


def _could_fuse(layer: Layer, plan: Plan) -> bool:
    if layer.channel_axis == -1:
        return plan.assignment[layer.name].precision != "dynamic"
    downstream = [layer.output]
    for value in downstream:
        for consumer in value.consumers():
            if consumer.op_type == "QuantizeLinear":
                return True
            if roles.moves_values(consumer) or roles.clamp_bounds(consumer):
                downstream += consumer.outputs
    return False


def _would_round_its_input(layer: Layer, plan: Plan) -> bool:
    if layer.is_conv or not layer.is_plain:
        return False
    if plan.precision(layer.node) == "weights":
        return not plan.layers[layer.name].qparams.blocks
    return edit.operand(edit.producer(layer.input), 2).dtype in (INT16, UINT16)
