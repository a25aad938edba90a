"""Write dynamically quantized layers, which compute their input's scale in each run."""

import numpy as np
import onnx_ir as ir

from ptqflow.backends.writer.qoperator import CONTRIB
from ptqflow.core.plan import LayerWeights, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant
from ptqflow.graph.layer import Layer

# DynamicQuantizeLSTM takes a scale and a zero point for each matrix, from this input on.
FIRST_LSTM_SCALE = 8


def write_dynamic_layer(
    editor: edit.Editor,
    layer: Layer,
    weights: LayerWeights,
    stored: list[ir.Value],
    quantizer: ir.Node,
) -> None:
    """Use standard operators. ONNX Runtime fuses those of a MatMul into DynamicQuantizeMatMul."""
    node, name = layer.node, layer.name
    (x, x_scale, x_zero), (w, w_scale, w_zero) = quantizer.outputs, stored
    channel_shape = (-1, *[1] * (len(layer.shape) - 2))
    product = editor.insert(node, "MatMulInteger", [x, w, x_zero, w_zero], f"{name}_sums")
    sums = editor.apply(node, "Cast", product.outputs, f"{name}_float", to=ir.DataType.FLOAT)
    scale = editor.insert(node, "Mul", [x_scale, w_scale], f"{name}_scale")
    if layer.is_conv:
        product.op_type = "ConvInteger"
        product.attributes.update(node.attributes)
        editor.set_constant(product, 3, weights.qparams.zero_point.flat[0], f"{name}_zero_point")
        editor.set_constant(scale, 1, weights.qparams.scale.reshape(channel_shape), f"{name}_scale")
    result = editor.apply(node, "Mul", [sums, scale.outputs[0]], f"{name}_scaled")
    replace_layer(editor, layer, weights, product, result)


def replace_layer(
    editor: edit.Editor, layer: Layer, weights: LayerWeights, product: ir.Node, result: ir.Value
) -> None:
    """Add the float bias to `result`, and remove the layer's node. `product` takes its name."""
    name = layer.name
    if layer.bias_add is not None:
        layer.store(editor, bias=weights.bias)
    elif weights.bias is not None:
        bias = weights.bias.reshape(-1, *[1] * (len(layer.shape) - 2))
        terms = [result, editor.constant(f"{name}.bias", bias)]
        result = editor.apply(layer.node, "Add", terms, f"{name}_biased")
    editor.bypass(layer.node, result)
    product.name = name


def write_dynamic_lstm(editor: edit.Editor, matrices: list[Constant], plan: Plan) -> None:
    node = matrices[0].node
    # A constant's name depends on its node, so note the names before the node changes.
    planned = [(matrix.index, matrix.name) for matrix in matrices]
    node.op_type, node.domain = "DynamicQuantizeLSTM", CONTRIB
    editor.graph.opset_imports[CONTRIB] = 1
    node.attributes.pop("layout", None)
    for number, (index, name) in enumerate(planned):
        qvalues, qparams = plan.layers[name].qvalues, plan.layers[name].qparams
        editor.set_input(node, index, editor.constant(name, qvalues.swapaxes(1, 2)))
        for offset, key in enumerate(("scale", "zero_point")):
            # The kernel takes (directions, rows) per channel, and (directions,) per tensor.
            array = np.asarray(getattr(qparams, key))
            array = array[..., 0] if array.shape[1] > 1 else array.reshape(-1)
            position = FIRST_LSTM_SCALE + 2 * number + offset
            editor.set_input(node, position, editor.constant(f"{name}_{key}", array))
