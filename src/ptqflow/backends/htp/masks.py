"""Respell the nodes that PyTorch writes around a mask, and that the HTP cannot compile."""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit


def drop_nan_guard(editor: edit.Editor, test: ir.Node) -> None:
    """Where(IsNaN(x), 0, y) is y, for an x that comes from codes and so is never NaN."""
    where = edit.only_consumer(test.outputs[0])
    is_guard = where is not None and where.op_type == "Where"
    if where and is_guard and edit.kind(edit.operand(test).producer()) == "DequantizeLinear":
        filler = edit.operand(where, 1).producer()
        editor.bypass(where, edit.operand(where, 2))
        for node in (test, filler):
            if node is not None and not node.outputs[0].uses():
                editor.remove(node)


def flatten_gather_nd(editor: edit.Editor, node: ir.Node) -> None:
    """A GatherND of single flags. Fixed sizes fold all but a Gather of int32 away."""
    flags, places = edit.operand(node), edit.operand(node, 1)
    picks_elements = (
        flags.shape is not None and places.shape and places.shape[-1] == len(flags.shape) == 2
    )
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
    offsets = apply("Mul", apply("Mod", places, apply("Shape", flags)), strides)
    numbers = apply("Reshape", apply("Cast", flags, to=ir.DataType.INT32), [-1])
    picked = apply("Gather", numbers, apply("ReduceSum", offsets, [-1], keepdims=0))
    editor.bypass(node, apply("Cast", picked, to=ir.DataType.BOOL))
