"""Find the nodes that compute coordinates from constants such as anchors or a sampling grid.

Coordinates need more than 8 bits: over 640 pixels, one step is 2.5 of them. SQNR does not show
that loss, because a coordinate is large beside its error. So these nodes are found by structure.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.constants import MIN_ELEMENTS, SHORTEST_ROW
from ptqflow.graph.layer import Layer
from ptqflow.graph.subgraphs import CONTROL_FLOW

# A point has two or three, and a box four.
MAX_COORDINATES = 4
# Boxes are decoded with these. A coordinate that goes in is still one when it comes out.
DECODING = frozenset(
    {*roles.COMBINING, *roles.MOVING}
    | {"Abs", "Cast", "Clip", "Exp", "Log", "Neg", "Pow", "Relu", "Sigmoid", "Sqrt", "Where"}
    | {"Compress", "GatherElements", "GatherND", "Pad", "ReduceSum", "ScatterND"}
    | {"Ceil", "Floor", "Identity", "Mod", "ReduceMax", "ReduceMin", "Round", "Tanh"}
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
    """The inputs whose values would still be coordinates in the node's result."""
    kind = edit.kind(node)
    if kind in COORDINATE_INPUTS:
        return [edit.operand(node, COORDINATE_INPUTS[kind])]
    if kind == "ScatterND":
        return [edit.operand(node, 0), edit.operand(node, 2)]
    if kind in ("Sum", "Mean"):
        return edit.reads(node)
    if kind in CONTROL_FLOW:
        return [value for value in edit.reads(node) if value.const_value is None]
    if layer := Layer.of(node):
        # Such as the 4x4 matrix that turns a box's centre and size into its corners.
        return [layer.input] if max(layer.channels, layer.fan_in) <= MAX_COORDINATES else []
    return roles.data_operands(node) if kind in DECODING else []


def _is_grid(value: ir.Value, reader: ir.Node) -> bool:
    """Whether it has values for each position, and is no bias, gain or learned table."""
    if edit.kind(value.producer()) == "Range":
        return True
    array = edit.constant(value)
    if array is None or array.dtype != np.float32 or array.size <= 1:
        return False
    array = array.squeeze()
    if edit.kind(reader) == "Gather":
        return array.ndim > 1 and min(array.shape) <= MAX_COORDINATES
    if array.ndim > 1:
        # A learned table varies along every axis. A grid has a short one, or repeats along one.
        return any(len(np.unique(line)) < SHORTEST_ROW for line in _middle_lines(array))
    layer = Layer.of(next(iter(reader.predecessors()), None))
    is_bias = layer is not None and layer.bias_add is reader
    return not is_bias and (array.size >= MIN_ELEMENTS or _is_evenly_spaced(array))


def _middle_lines(array: np.ndarray) -> list[np.ndarray]:
    """For each axis, the values along it through the array's centre."""
    centre = [length // 2 for length in array.shape]
    return [array[*centre[:axis], :, *centre[axis + 1 :]] for axis in range(array.ndim)]


def _is_evenly_spaced(vector: np.ndarray) -> bool:
    """Whether most steps between neighbours are equal, as in 0 1 2 3, or in 8 8 8 24 24 24."""
    if vector.size < SHORTEST_ROW or not np.isfinite(vector).all() or not np.ptp(vector):
        return False
    steps = np.round(np.diff(vector) / np.ptp(vector), 5)
    return bool(2 * np.unique(steps, return_counts=True)[1].max() >= steps.size)


def _is_expected_position(node: ir.Node, candidates: set[ir.Value]) -> bool:
    """Whether a layer's weights are the positions that a Softmax chooses among, as in YOLOv8."""
    layer = Layer.of(node)
    if layer is None or layer.channels > MAX_COORDINATES or layer.output not in candidates:
        return False
    source = layer.input.producer()
    while source is not None and roles.moves_values(source):
        source = edit.operand(source).producer()
    return edit.kind(source) == "Softmax"
