"""Leave the HTP no Clip between grids: behind a Conv it silently loses the lower limit."""

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import dequantized_constant, qparams_of, round_trip


def write_clamp(editor: edit.Editor, clamp: ir.Node) -> None:
    """Of a Relu or Clip whose input and result lie on one grid. No code changes."""
    bounds, source = roles.clamp_bounds(clamp), edit.operand(clamp)
    after, reading = next(iter(clamp.outputs[0].consumers())), edit.producer(source)
    writing, qparams = edit.producer(edit.operand(reading)), qparams_of(after)
    assert bounds is not None
    if (
        qparams.clamps_to(*bounds)
        and edit.only_consumer(source)
        and edit.only_consumer(writing.outputs[0])
    ):
        after.replace_input_with(0, edit.operand(writing))
        for node in (clamp, reading, writing):
            editor.remove(node)
    elif clamp.op_type == "Clip":
        name = edit.name(clamp)
        # A limit beyond the grid is its end.
        low, high = (
            dequantized_constant(editor, clamp, f"{name}_limit", limit, qparams) for limit in bounds
        )
        raised = editor.apply(clamp, "Max", [source, low], f"{name}_raised")
        rounded = round_trip(editor, clamp, raised, after.inputs[1:])
        editor.bypass(clamp, editor.apply(clamp, "Min", [rounded, high], f"{name}_lowered"))
