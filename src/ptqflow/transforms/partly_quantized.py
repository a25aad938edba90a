"""Keep constant folding from turning a partly quantized model's weights back into floats."""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit
from ptqflow.transforms.cleanup import initializers_to_inputs, lift_constants

QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")
WEIGHT_TYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16)


def hide_quantized_weights(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """Make inputs of the quantized weights, scales and zero points, and return their tensors."""
    graphs = (model.graph, *model.functions.values())
    if any(node.op_type in QDQ_OPERATORS for graph in graphs for node in graph):
        common.InlinePass()(model)
        lift_constants(model)
    return initializers_to_inputs(model, filter(_is_quantized, model.graph.initializers.values()))


def _is_quantized(value: ir.Value) -> bool:
    if (tensor := value.const_value) is None:
        return False
    is_integer_matrix = tensor.dtype in WEIGHT_TYPES and len(tensor.shape) > 1
    return is_integer_matrix or any(node.op_type in QDQ_OPERATORS for node in value.consumers())


def restore_quantized_weights(model: ir.Model, tensors: dict[str, ir.TensorProtocol]) -> None:
    for value in [value for value in model.graph.inputs if value.name in tensors]:
        model.graph.inputs.remove(value)
        if value.uses() or value.is_graph_output():
            value.const_value = tensors[edit.name(value)]
            model.graph.register_initializer(value)
