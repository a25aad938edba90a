"""Find the nodes that compute coordinates from constants such as anchors or a sampling grid.

Coordinates need more than 8 bits: over 640 pixels, one step is 2.5 of them. SQNR does not show
that loss, because a coordinate is large beside its error. So these nodes are found by structure.
"""

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.constants import FEWEST_ELEMENTS
from ptqflow.graph.layer import Layer

# A point has two or three, and a box four.
MAX_COORDINATES = 4
# Boxes are decoded with these. A coordinate that goes in is still one when it comes out.
DECODING = frozenset(
    {*roles.COMBINING, *roles.MOVING}
    | {"Abs", "Cast", "Clip", "Exp", "Log", "Neg", "Pow", "Relu", "Sigmoid", "Sqrt", "Where"}
    | {"Compress", "GatherElements", "GatherND", "Pad", "ReduceSum", "ScatterND"}
)
# The input through which an operator takes coordinates.
COORDINATE_INPUTS = {"GridSample": 1, "RoiAlign": 1, "NonMaxSuppression": 0}


def coordinate_nodes(graph: ir.Graph) -> set[ir.Node]:
    """From each constant that holds geometry, on to the outputs and operators that use it."""
    candidates = _possible_coordinates(graph)
    nodes: set[ir.Node] = set()
    for node in graph:
        sources = [value for value in _passed_on(node) if value in candidates]
        reads_grid = any(_is_grid(value, node) for value in sources)
        decodes = any(value.producer() in nodes for value in sources)
        if reads_grid or decodes or _is_expected_position(node, candidates):
            nodes.add(node)
    return nodes


def _possible_coordinates(graph: ir.Graph) -> set[ir.Value]:
    """The values that arithmetic alone leads to an output, or to an input for coordinates.

    One that also reaches a normalization is a feature, as a position embedding is.
    """
    used, normalized = set(graph.outputs), set[ir.Value]()
    for node in reversed(graph):
        kind = edit.kind(node)
        if kind in COORDINATE_INPUTS or not used.isdisjoint(node.outputs):
            used.update(_passed_on(node))
        if kind == "ReduceMean" or kind.endswith("Normalization"):
            normalized.update(edit.activations(node))
        elif kind in DECODING and not normalized.isdisjoint(node.outputs):
            normalized.update(_passed_on(node))
    return used - normalized


def _passed_on(node: ir.Node) -> list[ir.Value]:
    kind = edit.kind(node)
    if kind in COORDINATE_INPUTS:
        return [edit.operand(node, COORDINATE_INPUTS[kind])]
    if kind == "ScatterND":
        return [edit.operand(node, 0), edit.operand(node, 2)]
    return roles.data_operands(node) if kind in DECODING else []


def _is_grid(value: ir.Value, reader: ir.Node) -> bool:
    """Whether it is a constant with values for each position: no bias, gain or embedding table."""
    tensor = value.const_value
    if tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return False
    lengths = [length for length in tensor.shape.numpy() if length > 1]
    if edit.kind(reader) == "Gather":
        return len(lengths) > 1 and min(lengths) <= MAX_COORDINATES
    layer = Layer.of(next(iter(reader.predecessors()), None))
    is_bias = layer is not None and layer.bias_add is reader
    return len(lengths) > 1 or (tensor.size >= FEWEST_ELEMENTS and not is_bias)


def _is_expected_position(node: ir.Node, candidates: set[ir.Value]) -> bool:
    """Whether a layer's weights are the positions that a Softmax chooses among, as in YOLOv8."""
    layer = Layer.of(node)
    if layer is None or layer.channels > MAX_COORDINATES or layer.output not in candidates:
        return False
    source = layer.input.producer()
    while source is not None and roles.moves_values(source):
        source = edit.operand(source).producer()
    return edit.kind(source) == "Softmax"
