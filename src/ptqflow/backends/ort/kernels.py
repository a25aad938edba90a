"""Rewrite the nodes between layers into the forms that ONNX Runtime has integer kernels for."""

import numpy as np
import onnx_ir as ir

from ptqflow.core.quant_params import QuantParams, Scheme, exact_step
from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import quantize_constants


def prepare_node(editor: edit.Editor, node: ir.Node, qparams: dict[ir.Value, QuantParams]) -> None:
    """Drop a Relu or Clip whose quantizer clamps anyway. Quantize an Add's or a Mul's constant."""
    bounds, result = roles.clamp_bounds(node), node.outputs[0]
    if bounds and qparams[result].clamps_to(*bounds):
        del qparams[result]
        editor.bypass(node, edit.operand(node))
    elif node.op_type in ("Add", "Mul"):
        _quantize_constants_exactly(editor, node, qparams[result].scheme)


def hard_sigmoid_qparams(scheme: Scheme) -> QuantParams:
    """Give a HardSigmoid's output the exact range [0, 1], which `hard_sigmoid_as_add` needs."""
    return Scheme(scheme.dtype, symmetric=False).fit(0, 1)


def hard_sigmoid_as_add(editor: edit.Editor, node: ir.Node, qparams: QuantParams) -> QuantParams:
    """Turn a HardSigmoid into an integer Add, and return the parameters of the Q after it.

    It uses clip(alpha x + beta, 0, 1) = alpha clip(x + beta / alpha, 0, 1 / alpha).
    The Add's output is quantized to [0, 1 / alpha], which clips it. Dequantizing those integers
    to [0, 1] multiplies by alpha.
    """
    alpha, beta = roles.hard_sigmoid_terms(node)
    node.op_type = "Add"
    node.attributes.clear()
    editor.set_constant(node, 1, np.float32(beta / alpha), f"{node.name}_offset")
    _quantize_constants_exactly(editor, node, qparams.scheme)
    return qparams.scheme.fit(0, 1 / alpha)


def _quantize_constants_exactly(editor: edit.Editor, node: ir.Node, scheme: Scheme) -> None:
    middle = np.asarray(scheme.middle, scheme.storage)
    tensor_qparams = {
        edit.name(value): QuantParams(scheme, np.asarray(exact_step(array), np.float32), middle)
        for value in node.inputs
        if value is not None and (array := edit.constant(value)) is not None
    }
    quantize_constants(editor, node, tensor_qparams)
