"""Layers that measure their input's grid in each run."""

import numpy as np
import onnx_ir as ir

from ptqflow.backends.writer.qoperator import CONTRIB
from ptqflow.core.plan import LayerWeights, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant
from ptqflow.graph.layer import Layer

FIRST_LSTM_GRID = 8


def write_dynamic_layer(
    editor: edit.Editor,
    layer: Layer,
    weights: LayerWeights,
    stored: list[ir.Value],
    measured: ir.Node,
) -> None:
    """Standard operators only. ONNX Runtime fuses a MatMul's into DynamicQuantizeMatMul."""
    node, name = layer.node, layer.name
    (x, x_scale, x_zero), (w, w_scale, w_zero) = measured.outputs, stored
    shape = (-1, *[1] * (len(layer.shape) - 2))
    product = editor.insert(node, "MatMulInteger", [x, w, x_zero, w_zero], f"{name}_sums")
    sums = editor.apply(node, "Cast", product.outputs, f"{name}_float", to=ir.DataType.FLOAT)
    scale = editor.insert(node, "Mul", [x_scale, w_scale], f"{name}_scale")
    if layer.is_conv:
        product.op_type = "ConvInteger"
        product.attributes.update(node.attributes)
        editor.set_constant(product, 3, weights.qparams.zero_point.flat[0], f"{name}_zero_point")
        editor.set_constant(scale, 1, weights.qparams.scale.reshape(shape), f"{name}_scale")
    result = editor.apply(node, "Mul", [sums, scale.outputs[0]], f"{name}_scaled")
    if layer.bias_add is not None:
        layer.store(editor, bias=weights.bias)
    elif weights.bias is not None:
        bias = editor.constant(f"{name}.bias", weights.bias.reshape(shape))
        result = editor.apply(node, "Add", [result, bias], f"{name}_biased")
    editor.bypass(node, result)
    product.name = name


def write_dynamic_lstm(editor: edit.Editor, matrices: list[Constant], plan: Plan) -> None:
    node = matrices[0].node
    planned = [(matrix.index, matrix.name) for matrix in matrices]
    node.op_type, node.domain = "DynamicQuantizeLSTM", CONTRIB
    editor.graph.opset_imports[CONTRIB] = 1
    node.attributes.pop("layout", None)
    for number, (index, name) in enumerate(planned):
        qvalues, qparams = plan.layers[name].qvalues, plan.layers[name].qparams
        editor.set_input(node, index, editor.constant(name, qvalues.swapaxes(1, 2)))
        for offset, key in enumerate(("scale", "zero_point")):
            terms = np.asarray(getattr(qparams, key))
            terms = terms[..., 0] if terms.shape[1] > 1 else terms.reshape(-1)
            position = FIRST_LSTM_GRID + 2 * number + offset
            editor.set_input(node, position, editor.constant(f"{name}_{key}", terms))
