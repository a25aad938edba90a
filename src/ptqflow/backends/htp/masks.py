"""Rewrite the nodes around an attention mask that PyTorch exports and the HTP cannot compile."""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit


def drop_nan_guard(editor: edit.Editor, is_nan: ir.Node) -> None:
    """Replace Where(IsNaN(x), 0, y) with y if x is dequantized, since it is then never NaN."""
    where = edit.only_consumer(is_nan.outputs[0])
    is_guard = where is not None and where.op_type == "Where"
    if where and is_guard and edit.kind(edit.operand(is_nan).producer()) == "DequantizeLinear":
        fallback = edit.operand(where, 1).producer()
        editor.bypass(where, edit.operand(where, 2))
        for node in (is_nan, fallback):
            if node is not None and not node.outputs[0].uses():
                editor.remove(node)


def flatten_gather_nd(editor: edit.Editor, node: ir.Node) -> None:
    """Replace a GatherND of single booleans from a matrix with a Gather from the flat matrix.

    With fixed sizes the index arithmetic is folded away, and only a Gather of int32 is left.
    """
    flags, indices = edit.operand(node), edit.operand(node, 1)
    is_matrix = flags.shape is not None and len(flags.shape) == 2
    picks_elements = is_matrix and indices.shape and indices.shape[-1] == 2
    if flags.dtype != ir.DataType.BOOL or not picks_elements or edit.attribute(node, "batch_dims"):
        return

    def apply(op_type: str, *inputs: ir.Value | list[int], **attributes: int) -> ir.Value:
        name = f"{node.name}_flat"
        values = [
            editor.constant(name, np.array(x, np.int64)) if isinstance(x, list) else x
            for x in inputs
        ]
        return editor.apply(node, op_type, values, name, **attributes)

    strides = apply("Concat", apply("Shape", flags, start=1), [1], axis=0)
    # Mod turns negative indices into positive ones.
    offsets = apply("Mul", apply("Mod", indices, apply("Shape", flags)), strides)
    numbers = apply("Reshape", apply("Cast", flags, to=ir.DataType.INT32), [-1])
    picked = apply("Gather", numbers, apply("ReduceSum", offsets, [-1], keepdims=0))
    editor.bypass(node, apply("Cast", picked, to=ir.DataType.BOOL))
