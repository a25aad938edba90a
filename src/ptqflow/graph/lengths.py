"""Find where a model rounds a number of its own into a length, as a voice does with durations."""

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.constants import RECURRENT
from ptqflow.graph.layer import WEIGHTED

# By operator: the inputs whose values set the shape of its result.
SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2),
    "Split": (1,),
    "SplitToSequence": (1,),
    "Tile": (1,),
}


def predicted_lengths(graph: ir.Graph) -> list[ir.Value]:
    """The floats that layers compute, and that set a size once they are rounded."""
    sizing: set[ir.Value | None] = set()
    for node in reversed(graph):
        sizing.update(edit.optional(node, index) for index in SIZE_INPUTS.get(node.op_type, ()))
        if _passes_values(node) and not sizing.isdisjoint(node.outputs):
            sizing.update(edit.reads(node))
    inexact: set[ir.Value] = set()
    found = []
    for node in graph:
        is_reached = not inexact.isdisjoint(node.inputs)
        if is_reached and _rounds(node):
            found += [edit.operand(node)] if node.outputs[0] in sizing else []
        elif node.op_type in (*WEIGHTED, *RECURRENT) or (is_reached and _passes_values(node)):
            inexact.update(value for value in node.outputs if _may_be_float(value))
    return list(dict.fromkeys(found))


def upstream_of_lengths(graph: ir.Graph) -> set[ir.Node]:
    wanted, nodes = set(predicted_lengths(graph)), set()
    for node in reversed(graph):
        if _passes_values(node) and not wanted.isdisjoint(node.outputs):
            nodes.add(node)
            wanted.update(edit.reads(node))
    return nodes


def _passes_values(node: ir.Node) -> bool:
    return edit.kind(node) not in roles.SHAPE_OPERATORS


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _rounds(node: ir.Node) -> bool:
    if edit.kind(node) == "Cast":
        return ir.DataType(edit.attribute(node, "to")).is_integer()
    return edit.kind(node) in ("Ceil", "Floor", "Round")
