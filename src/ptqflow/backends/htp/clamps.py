"""Remove each quantized Clip: after a Conv, the HTP silently ignores its lower limit."""

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import dequantized_constant, qparams_of, round_trip


def write_clamp(editor: edit.Editor, clamp: ir.Node) -> None:
    """Rewrite Q -> DQ -> Relu or Clip -> Q, where both Qs have one scale. No value changes.

    If the quantizer clamps anyway, only the last Q stays. Otherwise a Clip becomes Max and Min.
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
        low, high = (
            dequantized_constant(editor, clamp, f"{name}_limit", limit, qparams) for limit in bounds
        )
        raised = editor.apply(clamp, "Max", [source, low], f"{name}_raised")
        rounded = round_trip(editor, clamp, raised, output_q.inputs[1:])
        editor.bypass(clamp, editor.apply(clamp, "Min", [rounded, high], f"{name}_lowered"))
