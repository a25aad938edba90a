"""Find the nodes that compute coordinates from constants such as anchors or a sampling grid.

Coordinates need more than 8 bits: on a 640-pixel image, one 8-bit step is 2.5 pixels. SQNR hides
that loss, because a coordinate is large compared with its error. So these nodes are found from the
graph's structure.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.constants import MIN_ELEMENTS, MIN_ROW_LENGTH
from ptqflow.graph.layer import Layer
from ptqflow.graph.subgraphs import CONTROL_FLOW

# The most numbers that describe one position: a point has two or three, and a box has four.
MAX_COORDINATES = 4
# Box decoding uses these operators. If their input holds coordinates, so does their output.
DECODING = frozenset(
    {*roles.COMBINING, *roles.MOVING}
    | {"Abs", "Cast", "Clip", "Exp", "Log", "Neg", "Pow", "Relu", "Sigmoid", "Sqrt", "Where"}
    | {"Compress", "GatherElements", "GatherND", "Pad", "ReduceSum", "ScatterND"}
    | {"Ceil", "Floor", "Identity", "Mod", "ReduceMax", "ReduceMin", "Round", "Tanh"}
)
# The position of the input through which an operator takes coordinates.
COORDINATE_INPUTS = {"GridSample": 1, "RoiAlign": 1, "NonMaxSuppression": 0}


def coordinate_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes on a path from anchors or a grid to an output, NMS, RoiAlign or the like."""
    candidates = _possible_coordinates(graph)
    nodes: set[ir.Node] = set()
    for node in graph:
        sources = [value for value in _coordinate_inputs(node) if value in candidates]
        reads_positions = any(_holds_positions(value, node) for value in sources)
        decodes = any(value.producer() in nodes for value in sources)
        if reads_positions or decodes or _is_expected_position(node, candidates):
            nodes.add(node)
    return nodes


def head_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes behind the last trained layers. A layer that decodes boxes is untrained."""
    coordinates, body = coordinate_nodes(graph), set[ir.Node | None]()
    for node in reversed(graph):
        if node in body or (Layer.of(node) and node not in coordinates):
            body.update([node], (value.producer() for value in edit.reads(node)))
    return {node for node in graph if node not in body}


def _possible_coordinates(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that flow into an output, NMS or the like through box decoding alone.

    A value that also feeds a normalization is left out. It is a feature, such as a position
    embedding, and not a coordinate.
    """
    used, normalized = set(graph.outputs), set[ir.Value]()
    for node in reversed(graph):
        kind = edit.kind(node)
        if kind in COORDINATE_INPUTS or not used.isdisjoint(node.outputs):
            used.update(_coordinate_inputs(node))
        if kind == "ReduceMean" or kind.endswith("Normalization"):
            normalized.update(edit.activations(node))
        elif kind in DECODING and not normalized.isdisjoint(node.outputs):
            normalized.update(_coordinate_inputs(node))
    return used - normalized


def _coordinate_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that the node reads as coordinates, or whose coordinates it passes on."""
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
        # A layer of up to 4x4 weights may turn a box's centre and size into its corners.
        return [layer.input] if max(layer.channels, layer.fan_in) <= MAX_COORDINATES else []
    return roles.data_operands(node) if kind in DECODING else []


def _holds_positions(value: ir.Value, consumer: ir.Node) -> bool:
    """Return True for anchors or a sampling grid, and False for a bias, gain or learned table."""
    if edit.kind(value.producer()) == "Range":
        return True
    array = edit.constant(value)
    if array is None or array.dtype != np.float32 or array.size <= 1:
        return False
    array = array.squeeze()
    if edit.kind(consumer) == "Gather":
        return array.ndim > 1 and min(array.shape) <= MAX_COORDINATES
    if array.ndim > 1:
        # A grid has few distinct values along some axis. A learned table has many along every axis.
        centre = [length // 2 for length in array.shape]
        lines = (array[*centre[:axis], :, *centre[axis + 1 :]] for axis in range(array.ndim))
        return any(len(np.unique(line)) < MIN_ROW_LENGTH for line in lines)
    layer = Layer.of(next(iter(consumer.predecessors()), None))
    is_bias = layer is not None and layer.bias_add is consumer
    return not is_bias and (array.size >= MIN_ELEMENTS or _is_evenly_spaced(array))


def _is_evenly_spaced(vector: np.ndarray) -> bool:
    """Return whether most steps between neighbours are equal, as in 0 1 2 3 or 8 8 8 24 24 24."""
    if vector.size < MIN_ROW_LENGTH or not np.isfinite(vector).all() or not np.ptp(vector):
        return False
    steps = np.round(np.diff(vector) / np.ptp(vector), 5)
    return bool(2 * np.unique(steps, return_counts=True)[1].max() >= steps.size)


def _is_expected_position(node: ir.Node, candidates: set[ir.Value]) -> bool:
    """Recognize a layer that turns a Softmax over bins into a coordinate, like YOLOv8's DFL."""
    layer = Layer.of(node)
    if layer is None or layer.channels > MAX_COORDINATES or layer.output not in candidates:
        return False
    source = layer.input.producer()
    while source is not None and roles.moves_values(source):
        source = edit.operand(source).producer()
    return edit.kind(source) == "Softmax"
