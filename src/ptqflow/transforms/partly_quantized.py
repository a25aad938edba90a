"""Keep a partly quantized model's codes and scales from being folded back into floats.

They stand among the model's inputs while the other passes run.
"""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
CODES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16)

Held = dict[str, ir.TensorProtocol]


def hold_quantized_weights(model: ir.Model) -> Held:
    if any(node.op_type in QUANTIZERS for node in model.graph) or any(
        node.op_type in QUANTIZERS for function in model.functions.values() for node in function
    ):
        common.InlinePass()(model)
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    held: Held = {}
    for name, value in list(model.graph.initializers.items()):
        if (tensor := value.const_value) is None:
            continue
        is_codes = tensor.dtype in CODES and len(tensor.shape) > 1
        if is_codes or any(node.op_type in QUANTIZERS for node in value.consumers()):
            held[name] = tensor
            del model.graph.initializers[name]
            value.const_value, value.dtype = None, tensor.dtype
            value.shape = ir.Shape(tensor.shape.numpy())
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return held


def release(model: ir.Model, held: Held) -> None:
    for value in [value for value in model.graph.inputs if value.name in held]:
        model.graph.inputs.remove(value)
        if value.uses() or value.is_graph_output():
            value.const_value = held[edit.name(value)]
            model.graph.register_initializer(value)
