"""Run bfloat16 models where there are no kernels for them."""

import onnx_ir as ir

from ptqflow.graph import edit

NARROW, WIDE = ir.DataType.BFLOAT16, ir.DataType.FLOAT

# In the name of a DequantizeLinear whose grid the target's compiler does not round on.
SKIPPED = "_skipped_grid"


def skip_grids(model: ir.Model) -> ir.Model:
    """This uses the given model up."""
    editor = edit.Editor(model)
    for node in list(model.graph):
        if node.op_type == "DequantizeLinear" and SKIPPED in edit.name(node):
            quantizer = edit.producer(edit.operand(node))
            editor.bypass(node, edit.operand(quantizer))
            editor.remove(quantizer)
    return model


def emulate_bfloat16(original: ir.Model) -> ir.Model | None:
    """A copy whose nodes compute in float32 and round their results. None if none has to."""
    model = original.clone()
    graphs = list(model.graphs())
    changed = sum(_emulate_in(edit.Editor(model, graph)) for graph in graphs)
    return model if changed else None


def _emulate_in(editor: edit.Editor) -> int:
    nodes = [
        node
        for node in editor.graph
        if node.op_type != "Cast" and any(value.dtype == NARROW for value in node.outputs)
    ]
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == NARROW:
                wide = editor.apply(node, "Cast", [value], f"{value.name}_wide", to=WIDE)
                node.replace_input_with(index, wide)
        for value in (value for value in node.outputs if value.dtype == NARROW):
            rounded = editor.append_to(value, "Cast", [], f"{value.name}_rounded", to=NARROW)
            editor.substitute(value, rounded, except_in=[edit.producer(rounded)])
            value.type, rounded.type = ir.TensorType(WIDE), ir.TensorType(NARROW)
    return len(nodes)
