"""Rewrite a model so that ONNX Runtime's CPU kernels compute what another device would."""

import onnx_ir as ir

from ptqflow.graph import edit

BFLOAT16, FLOAT32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT

# A DequantizeLinear has this in its name if the target's compiler will fuse its Q/DQ pair away.
SKIPPED = "_skipped_grid"


def remove_skipped_qdq(model: ir.Model) -> ir.Model:
    """Remove the Q/DQ pairs that are marked SKIPPED, in place."""
    editor = edit.Editor(model)
    for node in list(model.graph):
        if node.op_type == "DequantizeLinear" and SKIPPED in edit.name(node):
            quantizer = edit.producer(edit.operand(node))
            editor.bypass(node, edit.operand(quantizer))
            editor.remove(quantizer)
    return model


def emulate_bfloat16(original: ir.Model) -> ir.Model | None:
    """A copy that computes in float32 and rounds to bfloat16, or None if no node uses that type."""
    model, is_changed = original.clone(), False
    for graph in list(model.graphs()):
        editor = edit.Editor(model, graph)
        for node in list(graph):
            if node.op_type != "Cast" and any(value.dtype == BFLOAT16 for value in node.outputs):
                _compute_in_float32(node, editor)
                is_changed = True
    return model if is_changed else None


def _compute_in_float32(node: ir.Node, editor: edit.Editor) -> None:
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype == BFLOAT16:
            upcast = editor.apply(node, "Cast", [value], f"{value.name}_float32", to=FLOAT32)
            node.replace_input_with(index, upcast)
    for value in (value for value in node.outputs if value.dtype == BFLOAT16):
        rounded = editor.append_to(value, "Cast", [], f"{value.name}_rounded", to=BFLOAT16)
        editor.substitute(value, rounded, except_in=[edit.producer(rounded)])
        value.type, rounded.type = ir.TensorType(FLOAT32), ir.TensorType(BFLOAT16)
