"""Find the tensors whose rows need not match between a float and a quantized run.

A decision turns values into indices, counts or flags: TopK, NonZero, NMS, a predicted length. The
least rounding error can change it, and row n of all that is downstream is then another thing.
"""

from collections.abc import Callable

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.constants import RECURRENT
from ptqflow.graph.layer import WEIGHTED

# Any other operator decides if it gives whole numbers or flags.
DECIDING = frozenset(
    "ArgMax ArgMin Bernoulli Ceil Floor Hardmax Multinomial NonMaxSuppression NonZero Range Round "
    "TopK Unique".split()
)
UNMOVED_BY_ROUNDING = frozenset({*roles.SHAPE_OPERATORS, "IsInf", "IsNaN"})


def downstream_of_decisions(graph: ir.Graph, rounds: Callable[[ir.Node], bool]) -> set[ir.Value]:
    """`rounds` says which nodes put an error into their results."""
    disturbed: set[ir.Value] = set()
    unpaired: set[ir.Value] = set()
    for node in graph:
        sources = edit.reads(node)
        reads_error = rounds(node) or not disturbed.isdisjoint(sources)
        if not unpaired.isdisjoint(sources) or (reads_error and _decides(node)):
            unpaired.update(node.outputs)
        elif reads_error and edit.kind(node) not in UNMOVED_BY_ROUNDING:
            disturbed.update(node.outputs)
    return unpaired


def decided_on(graph: ir.Graph) -> list[ir.Value]:
    """What the first decision on each path reads, if a layer's error can reach it."""
    unpaired = downstream_of_decisions(graph, lambda node: edit.kind(node) in WEIGHTED)
    deciding = (
        n for n in graph if not unpaired.isdisjoint(n.outputs) and not any(edit.subgraphs(n))
    )
    return [v for n in deciding if unpaired.isdisjoint(n.inputs) for v in edit.activations(n)]


def _decides(node: ir.Node) -> bool:
    kind = edit.kind(node)
    if kind in DECIDING or any(edit.subgraphs(node)):
        return True
    if kind in UNMOVED_BY_ROUNDING:
        return False
    return any(_is_discrete(value) and not _only_selects(value) for value in node.outputs)


def _is_discrete(value: ir.Value) -> bool:
    return value.dtype is not None and not value.dtype.is_floating_point()


def _only_selects(flags: ir.Value) -> bool:
    """Where keeps every element in its place, as in an activation function that is spelled out."""
    in_place = all(edit.kind(node) == "Where" and index == 0 for node, index in flags.uses())
    return in_place and not flags.is_graph_output()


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
