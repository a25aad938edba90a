"""Hide initializers from constant folding, by temporarily turning them into graph inputs.

Two kinds need this: the defaults of optional inputs, which a caller may override, and the integer
weights of a partly quantized model, which folding would turn back into floats.
"""

from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit
from ptqflow.transforms.cleanup import lift_constants

QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")
WEIGHT_TYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16)

Tensors = dict[str, ir.TensorProtocol]


def detach_defaults(model: ir.Model, inputs: Iterable[ir.Value]) -> Tensors:
    """Remove the initializers of these inputs, and return their tensors by name."""
    defaults = {edit.name(v): v.const_value for v in inputs if v.const_value is not None}
    for name in defaults:
        model.graph.initializers.pop(name).const_value = None
    return defaults


def attach_defaults(model: ir.Model, defaults: Tensors) -> None:
    for value in model.graph.inputs:
        if value.name in defaults:
            value.const_value = defaults[edit.name(value)]
            model.graph.register_initializer(value)


def read_through_identities(model: ir.Model) -> None:
    """Put an Identity after each optional input, so that no node takes it for a constant."""
    editor = edit.Editor(model)
    for value in model.graph.inputs:
        if value.is_initializer() and (uses := list(value.uses())):
            identity = editor.append_to(value, "Identity", [], f"{value.name}_value")
            identity.type, identity.shape = value.type, value.shape
            for node, index in uses:
                node.replace_input_with(index, identity)


def initializers_to_inputs(model: ir.Model, values: list[ir.Value]) -> Tensors:
    tensors = detach_defaults(model, values)
    for value, tensor in zip(values, tensors.values(), strict=True):
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        if not value.is_graph_input():
            model.graph.inputs.append(value)
    return tensors


def inputs_to_initializers(model: ir.Model, tensors: Tensors) -> None:
    for value in [value for value in model.graph.inputs if value.name in tensors]:
        model.graph.inputs.remove(value)
        if value.uses() or value.is_graph_output():
            value.const_value = tensors[edit.name(value)]
            model.graph.register_initializer(value)


def hide_quantized_weights(model: ir.Model) -> Tensors:
    """Turn quantized weights, scales and zero points into inputs, and return their tensors."""
    graphs = (model.graph, *model.functions.values())
    if any(node.op_type in QDQ_OPERATORS for graph in graphs for node in graph):
        common.InlinePass()(model)
        lift_constants(model)
    quantized = [value for value in model.graph.initializers.values() if _is_quantized(value)]
    return initializers_to_inputs(model, quantized)


def _is_quantized(value: ir.Value) -> bool:
    if (tensor := value.const_value) is None:
        return False
    is_integer_matrix = tensor.dtype in WEIGHT_TYPES and len(tensor.shape) > 1
    return is_integer_matrix or any(node.op_type in QDQ_OPERATORS for node in value.consumers())
