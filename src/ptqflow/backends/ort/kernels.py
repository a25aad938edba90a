"""Rewrite the nodes between layers into the forms that ONNX Runtime has integer kernels for."""

from itertools import chain

import numpy as np
import onnx_ir as ir

from ptqflow.backends.writer.qoperator import CONTRIB
from ptqflow.core.plan import Plan
from ptqflow.core.quant_params import QuantParams, Scheme, exact_step
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.graph.qdq import (
    qparams_constants,
    qparams_of,
    quantize_constants,
    quantized_type,
)
from ptqflow.transforms.channel_groups import FACTORS, restoring_mul


def prepare_node(
    editor: edit.Editor, node: ir.Node, qparams: dict[ir.Value, QuantParams], plan: Plan
) -> None:
    """Drop a Relu or Clip whose quantizer clamps anyway. Quantize an Add's or a Mul's constant."""
    bounds, result = roles.clamp_bounds(node), node.outputs[0]
    if bounds and qparams[result].clamps_to(*bounds):
        del qparams[result]
        editor.bypass(node, edit.operand(node))
    elif node.op_type in ("Add", "Mul"):
        _quantize_constants_exactly(editor, node, qparams[result].scheme)
    elif node.op_type == "HardSigmoid" and plan.merges_gate_factors and restoring_mul(node):
        x, (_, beta) = edit.operand(node), roles.hard_sigmoid_terms(node)
        if plan.precision(edit.producer(x)) == plan.precision(node) and 0 <= beta <= 1:
            del qparams[x]  # `rewrite_hard_sigmoid` merges the two nodes.


def hard_sigmoid_qparams(scheme: Scheme) -> QuantParams:
    """Give a HardSigmoid's output the exact range [0, 1], which `rewrite_hard_sigmoid` needs."""
    return Scheme(scheme.dtype, symmetric=False).fit(0, 1)


def rewrite_hard_sigmoid(editor: edit.Editor, node: ir.Node, qparams: QuantParams) -> QuantParams:
    """Turn a HardSigmoid into an integer Add, and return the parameters of the Q after it.

    It uses clip(alpha x + beta, 0, 1) = alpha clip(x + beta / alpha, 0, 1 / alpha).
    The Add's output is quantized to [0, 1 / alpha], which clips it. Dequantizing those integers
    to [0, 1] multiplies by alpha.

    If x comes straight from a Mul, the node becomes that Mul, and the Q's zero point does the Add.
    """
    alpha, beta = roles.hard_sigmoid_terms(node)
    node.attributes.clear()
    if edit.kind(source := edit.producer(edit.operand(node))) == "Mul":
        node.op_type = "Mul"
        for index, value in enumerate(source.inputs):
            editor.set_input(node, index, value)
        editor.remove(source)
        return QuantParams(qparams.scheme, qparams.scale / alpha, qparams.quantize(np.array(beta)))
    node.op_type = "Add"
    editor.set_constant(node, 1, np.float32(beta / alpha), f"{node.name}_offset")
    _quantize_constants_exactly(editor, node, qparams.scheme)
    return qparams.scheme.fit(0, 1 / alpha)


def dequantize_per_channel(model: ir.Model) -> None:
    """Replace each float Mul between a DQ and a gate by a DQ with a scale for each channel."""
    editor = edit.Editor(model)
    for gate in list(model.graph):
        mul = restoring_mul(gate)
        # A Mul of the model's own may have a similar name, and any shape of constant.
        if mul is None or not edit.name(edit.operand(mul, 1)).endswith(f"_{FACTORS}"):
            continue
        if (factors := edit.constant(mul.inputs[1])) is None:
            continue
        source = edit.producer(edit.operand(mul))
        if source.op_type != "DequantizeLinear" or quantized_type(source) != ir.DataType.UINT8:
            continue
        # Before a Q, the optimizer would fuse the gate into a kernel that takes only one scale.
        if "QuantizeLinear" in map(edit.kind, gate.outputs[0].consumers()):
            continue
        x = qparams_of(source)
        scale = x.scale * factors.reshape(factors.shape[1], -1)[:, 0]
        qparams = QuantParams(x.scheme, scale, np.full(scale.shape, x.zero_point))
        inputs = [source.inputs[0], *qparams_constants(editor, edit.name(mul), qparams)]
        editor.bypass(mul, editor.apply(mul, "DequantizeLinear", inputs, edit.name(mul), axis=1))


def fuse_biases(model: ir.Model, layers: list[Layer], plan: Plan) -> None:
    """Write each integer MatMul with its bias as MatMulIntegerToFloat.

    The optimizer makes that kernel out of Q/DQ nodes too, but leaves the bias to a DQ and an Add.
    """
    editor = edit.Editor(model)
    for layer in layers:
        add, port = layer.bias_add, layer.bias_port
        if not (add and port and plan.precision(layer.node) == "integer"):
            continue
        x, w = (edit.producer(edit.operand(layer.node, index)) for index in (0, 1))
        if quantized_type(x) != ir.DataType.UINT8:
            continue
        stored = edit.producer(edit.operand(*port))
        bias = editor.constant(f"{layer.name}.bias", np.asarray(plan.layers[layer.name].bias, "f"))
        # The kernel takes both integer tensors, then both scales, then both zero points.
        inputs = [*chain(*zip(x.inputs, w.inputs, strict=True)), bias]
        product = editor.insert(add, "MatMulIntegerToFloat", inputs, f"{layer.name}_product")
        product.domain, model.opset_imports[CONTRIB] = CONTRIB, 1
        name = add.outputs[0].name
        editor.bypass(add, product.outputs[0])
        for node in (layer.node, x, w, stored):
            if not (node.outputs[0].uses() or node.outputs[0].is_graph_output()):
                editor.remove(node)
        product.name, product.outputs[0].name = layer.name, name


def _quantize_constants_exactly(editor: edit.Editor, node: ir.Node, scheme: Scheme) -> None:
    middle = np.asarray(scheme.middle, scheme.storage)
    tensor_qparams = {
        edit.name(value): QuantParams(scheme, np.asarray(exact_step(array), np.float32), middle)
        for value in node.inputs
        if value is not None and (array := edit.constant(value)) is not None
    }
    quantize_constants(editor, node, tensor_qparams)
