"""Spell the nodes between layers as ONNX Runtime's integer kernels take them.

1. A Relu or Clip that its grid makes redundant is dropped.
2. The constant of an Add or Mul is stored as codes that hold it exactly.
3. A HardSigmoid is an Add whose grid does the clipping, read back at another scale.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.core.quant_params import QuantParams, Scheme, exact_step
from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import quantize_constants


def adapt_node(
    editor: edit.Editor, node: ir.Node, tensor_qparams: dict[ir.Value, QuantParams]
) -> None:
    bounds, result = roles.clamp_bounds(node), node.outputs[0]
    if bounds and tensor_qparams[result].clamps_to(*bounds):
        del tensor_qparams[result]
        editor.bypass(node, edit.operand(node))
    elif node.op_type in ("Add", "Mul"):
        _quantize_exactly(editor, node, tensor_qparams[result].scheme)


def hard_sigmoid_as_add(editor: edit.Editor, node: ir.Node, scheme: Scheme) -> QuantParams:
    """clip(alpha x + beta, 0, 1) is alpha clip(x + beta / alpha, 0, 1 / alpha)."""
    alpha, beta = roles.hard_sigmoid_terms(node)
    node.op_type = "Add"
    node.attributes.clear()
    editor.set_constant(node, 1, np.float32(beta / alpha), f"{node.name}_offset")
    _quantize_exactly(editor, node, scheme)
    return scheme.fit(0, 1 / alpha)


def _quantize_exactly(editor: edit.Editor, node: ir.Node, scheme: Scheme) -> None:
    middle = np.asarray(scheme.middle, scheme.storage)
    tensor_qparams = {
        edit.name(value): QuantParams(scheme, np.asarray(exact_step(array), np.float32), middle)
        for value in node.inputs
        if value is not None and (array := edit.constant(value)) is not None
    }
    quantize_constants(editor, node, tensor_qparams)
