"""Find where a model turns floats into discrete choices, which quantization noise can flip.

Such a decision gives indices, counts or flags: TopK, NonZero, NMS, or a predicted length such as a
speech model's durations. Once it flips, row n of a later tensor means something else in the
quantized run than in the float run, so the two cannot be compared row by row.
"""

from collections.abc import Callable

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.constants import RECURRENT
from ptqflow.graph.layer import WEIGHTED

# Any other operator counts as a decision if its output has an integer or boolean type.
DECIDING = frozenset(
    "ArgMax ArgMin Bernoulli Ceil Floor Hardmax Multinomial NonMaxSuppression NonZero Range Round "
    "TopK Unique".split()
)
IGNORE_ROUNDING = frozenset({*roles.SHAPE_OPERATORS, "IsInf", "IsNaN"})
# For each operator, the positions of the inputs whose values set its output's shape.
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


def downstream_of_decisions(
    graph: ir.Graph, adds_error: Callable[[ir.Node], bool]
) -> set[ir.Value]:
    """Return the tensors after a noisy decision. `adds_error` tells which nodes add noise."""
    noisy: set[ir.Value] = set()
    unpaired: set[ir.Value] = set()
    for node in graph:
        sources = edit.reads(node)
        reads_error = adds_error(node) or not noisy.isdisjoint(sources)
        if not unpaired.isdisjoint(sources) or (reads_error and _decides(node)):
            unpaired.update(node.outputs)
        elif reads_error and edit.kind(node) not in IGNORE_ROUNDING:
            noisy.update(node.outputs)
    return unpaired


def decided_on(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs of the first decision on each path from a layer."""
    unpaired = downstream_of_decisions(graph, lambda node: edit.kind(node) in WEIGHTED)
    deciding = (
        n for n in graph if not unpaired.isdisjoint(n.outputs) and not any(edit.subgraphs(n))
    )
    return [v for n in deciding if unpaired.isdisjoint(n.inputs) for v in edit.activations(n)]


def _decides(node: ir.Node) -> bool:
    kind = edit.kind(node)
    if kind in DECIDING or any(edit.subgraphs(node)):
        return True
    if kind in IGNORE_ROUNDING:
        return False
    return any(_is_discrete(value) and not _only_selects(value) for value in node.outputs)


def _is_discrete(value: ir.Value) -> bool:
    return value.dtype is not None and not value.dtype.is_floating_point()


def _only_selects(flags: ir.Value) -> bool:
    """Flags that only feed a Where move no element, as in a hand-written activation function."""
    in_place = all(edit.kind(node) == "Where" and index == 0 for node, index in flags.uses())
    return in_place and not flags.is_graph_output()


def predicted_lengths(graph: ir.Graph) -> list[ir.Value]:
    """Return the floats that layers compute, and that set a tensor's size once they are rounded."""
    size_values: set[ir.Value | None] = set()
    for node in reversed(graph):
        size_values.update(
            edit.optional(node, index) for index in SIZE_INPUTS.get(node.op_type, ())
        )
        if _passes_values(node) and not size_values.isdisjoint(node.outputs):
            size_values.update(edit.reads(node))
    noisy: set[ir.Value] = set()
    lengths = []
    for node in graph:
        reads_noise = not noisy.isdisjoint(node.inputs)
        if reads_noise and _rounds(node):
            lengths += [edit.operand(node)] if node.outputs[0] in size_values else []
        elif node.op_type in (*WEIGHTED, *RECURRENT) or (reads_noise and _passes_values(node)):
            noisy.update(value for value in node.outputs if _may_be_float(value))
    return list(dict.fromkeys(lengths))


def upstream_of_lengths(graph: ir.Graph) -> set[ir.Node]:
    needed, nodes = set(predicted_lengths(graph)), set()
    for node in reversed(graph):
        if _passes_values(node) and not needed.isdisjoint(node.outputs):
            nodes.add(node)
            needed.update(edit.reads(node))
    return nodes


def _passes_values(node: ir.Node) -> bool:
    return edit.kind(node) not in roles.SHAPE_OPERATORS


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _rounds(node: ir.Node) -> bool:
    if edit.kind(node) == "Cast":
        return ir.DataType(edit.attribute(node, "to")).is_integer()
    return edit.kind(node) in ("Ceil", "Floor", "Round")
