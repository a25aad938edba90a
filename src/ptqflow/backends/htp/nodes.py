"""Rewrite single nodes that the HTP computes wrongly or cannot compile.

IsNaN and GatherND are handled because PyTorch exports them as part of attention masks.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import dequantized_constant, qparams_of, round_trip


def write_clamp(editor: edit.Editor, clamp: ir.Node) -> None:
    """Rewrite Q -> DQ -> Relu or Clip -> Q, where both Qs have the same scale. No value changes.

    If the quantized range lies within the clamp's limits, only the last Q stays. Otherwise a Clip
    becomes Max and Min, because the HTP silently ignores the lower limit of a Clip after a Conv.
    """
    bounds, source = roles.clamp_bounds(clamp), edit.operand(clamp)
    assert bounds is not None
    input_dq = edit.producer(source)
    input_q = edit.producer(edit.operand(input_dq))
    output_q = next(iter(clamp.outputs[0].consumers()))
    qparams = qparams_of(output_q)
    is_chain = edit.only_consumer(source) and edit.only_consumer(input_q.outputs[0])
    if is_chain and qparams.clamps_to(*bounds):
        output_q.replace_input_with(0, edit.operand(input_q))
        for node in (clamp, input_dq, input_q):
            editor.remove(node)
    elif clamp.op_type == "Clip":
        name = edit.name(clamp)
        # A limit outside the quantized range saturates at the range's end.
        low = dequantized_constant(editor, clamp, f"{name}_limit", bounds[0], qparams)
        high = dequantized_constant(editor, clamp, f"{name}_limit", bounds[1], qparams)
        raised = editor.apply(clamp, "Max", [source, low], f"{name}_raised")
        rounded = round_trip(editor, clamp, raised, output_q.inputs[1:])
        editor.bypass(clamp, editor.apply(clamp, "Min", [rounded, high], f"{name}_lowered"))


def keep_pad_float(editor: edit.Editor, pad: ir.Node) -> None:
    """Keep a Pad in float, by putting a no-op Max between the Pad and the DQ before it.

    The QNN provider would run DQ -> Pad -> Q on integers, with a wrong padding value.
    """
    source = edit.operand(pad)
    if edit.kind(source.producer()) == "DequantizeLinear":
        lowest = editor.constant(f"{pad.name}_least", np.float32(np.finfo(np.float16).min))
        pad.replace_input_with(0, editor.apply(pad, "Max", [source, lowest], f"{pad.name}_float"))


def drop_nan_guard(editor: edit.Editor, is_nan: ir.Node) -> None:
    """Replace Where(IsNaN(x), 0, y) with y if x is dequantized, since it is then never NaN."""
    where = edit.only_consumer(is_nan.outputs[0])
    source = edit.operand(is_nan).producer()
    if where and where.op_type == "Where" and edit.kind(source) == "DequantizeLinear":
        fallback = edit.operand(where, 1).producer()
        editor.bypass(where, edit.operand(where, 2))
        for node in (is_nan, fallback):
            if node is not None and not node.outputs[0].uses():
                editor.remove(node)


def flatten_gather_nd(editor: edit.Editor, node: ir.Node) -> None:
    """Replace GatherND(boolean matrix, [row, column] pairs) with a Gather from the flat matrix.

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
