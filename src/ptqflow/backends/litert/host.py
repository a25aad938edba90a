"""Choose the last nodes that the application computes in float, and cut them off the model.

Those are a Concat of unlike parts, a detector's decoding if 8 bits cannot hold it, and steps such
as a threshold. They stay in the plan and in the Q/DQ model, so that the simulation has the float
model's outputs.
"""

from collections.abc import Container, Mapping

import numpy as np
import onnx_ir as ir

from ptqflow.backends.litert.source import fixed_nodes, pixel_nodes
from ptqflow.backends.litert.write import WRITERS
from ptqflow.backends.operators import names
from ptqflow.calibration.result import Statistics
from ptqflow.core.parts import PART_GAP
from ptqflow.graph import edit, roles
from ptqflow.graph.extract import extract_nodes
from ptqflow.graph.geometry import coordinate_nodes, head_nodes
from ptqflow.graph.layer import Layer

# The reason of each such node starts with this, in the plan.
ON_HOST = "left to the application, since "
# Boxes are decoded in 8 bits if a step is at most this share of the distance between anchors. At a
# third, rounding YOLO11n's boxes costs 0.6 mAP, and the error's power grows with the step's square.
MAX_STEP_IN_CELLS = 0.5
# The number of steps between the ends of an int8 grid.
INT8_STEPS = 255
# These turn a model's results into masks, other types or unit vectors, which is little work.
FINISHING = names("Cast Equal Greater GreaterOrEqual Less LessOrEqual LpNormalization ReduceL2")


def host_nodes(graph: ir.Graph, statistics: Statistics) -> dict[ir.Node, str]:
    """Give the reason for each node. Without statistics, only what the graph shows is found."""
    head = head_nodes(graph) - fixed_nodes(graph) - pixel_nodes(graph)
    coordinates, kinds = coordinate_nodes(graph) & head, {node: edit.kind(node) for node in head}
    is_detector = bool(coordinates) or "NonMaxSuppression" in kinds.values()
    reasons = {
        node: f"the file can hold no {kind}"
        for node, kind in kinds.items()
        if kind in FINISHING or (is_detector and kind not in WRITERS)
    }
    for value in graph.inputs if is_detector else ():
        if head.issuperset(value.consumers()):  # Such as the size of the original picture.
            reasons |= dict.fromkeys(value.consumers(), "they read an input that no layer reads")
    if why := _why_not_8_bits(coordinates, statistics):
        decoding = (node for node in coordinates if not (Layer.of(node) or _only_moves(node)))
        reasons |= dict.fromkeys(decoding, why)
    reasons, last = _with_followers(graph, reasons), set[ir.Node]()
    for node in reversed(graph):
        if node in reasons or (_only_moves(node) and last.issuperset(node.successors())):
            last.add(node)
            if edit.kind(node) == "Concat" and _joins_unlike_parts(node, statistics):
                reasons.setdefault(node, "unlike values cannot share one scale")
    return {node: ON_HOST + reason for node, reason in _with_followers(graph, reasons).items()}


def _only_moves(node: ir.Node) -> bool:
    return roles.moves_values(node) or edit.kind(node) in ("Concat", "Identity")


def _with_followers(graph: ir.Graph, reasons: dict[ir.Node, str]) -> dict[ir.Node, str]:
    found: dict[ir.Node, str] = {}
    for node in graph:
        sources = (value.producer() for value in edit.reads(node))
        inherited = next((found[source] for source in sources if source in found), None)
        if reason := reasons.get(node, inherited):
            found[node] = reason
    return found


def _ranges(values: list[ir.Value], statistics: Statistics) -> list[tuple[float, float]]:
    seen = [statistics[name] for name in map(edit.name, values) if name in statistics]
    return [(min(entry.minimum, 0), max(entry.maximum, 0)) for entry in seen]


def _joins_unlike_parts(concat: ir.Node, statistics: Statistics) -> bool:
    """Probabilities are like each other, even where some stayed low, and like nothing else."""
    ranges = _ranges(edit.activations(concat), statistics)
    spans = [high - low for low, high in ranges if low < 0 or high > 1]
    return bool(spans) and (len(spans) < len(ranges) or max(spans) >= PART_GAP * min(spans))


def _why_not_8_bits(coordinates: set[ir.Node], statistics: Statistics) -> str | None:
    """Compare the largest step of any coordinate with the distance between the finest anchors."""
    sums = (node for node in coordinates if edit.kind(node) in ("Add", "Sub"))
    grids = [array for node in sums for array in edit.constants(node) if np.ptp(array)]
    if not grids:
        return "8 bits are not known to hold boxes whose anchors are computed"
    gaps = (np.abs(np.diff(grid, axis=axis)) for grid in grids for axis in range(grid.ndim))
    cell = min(np.median(gap[gap > 0]) for gap in gaps if gap.any())
    results = [node.outputs[0] for node in coordinates]
    spans = [high - low for low, high in _ranges(results, statistics)]
    widest = max(*spans, *(float(np.ptp(grid)) for grid in grids), 0)
    is_coarse = widest / INT8_STEPS > MAX_STEP_IN_CELLS * cell
    return "8 bits are too coarse for the boxes" if is_coarse else None


def split(
    original: ir.Model, left_out: Container[str], arrays: Mapping[str, np.ndarray]
) -> tuple[ir.Model, ir.Model]:
    """Return the model without the nodes named in `left_out`, and a model of those nodes.

    An output that they compute is replaced by the tensors that they read, in order. They take an
    input directly if no other node reads it. `arrays` has what they read of tensors that depend on
    shapes alone.
    """
    model = original.clone()
    editor, graph = edit.Editor(model), model.graph
    host = [node for node in graph if node.name in left_out]
    for value in {value for node in host for value in edit.reads(node) if value.name in arrays}:
        constant = editor.constant(edit.name(value), arrays[edit.name(value)])
        editor.substitute(value, constant, [n for n in value.consumers() if n not in host])
    inputs = [v for v in graph.inputs if v.is_graph_output() or {*v.consumers()} - {*host}]
    direct = [value for value in graph.inputs if value.uses() and value not in inputs]
    ports, seen = dict[ir.Value, None](), set(direct)
    for output in graph.outputs:
        pending, number = [output], 0
        while pending:
            if (value := pending.pop()) in seen or (value.is_initializer() and value is not output):
                continue
            seen.add(value)
            if (node := value.producer()) and node in host:
                pending += reversed(edit.reads(node))
                continue
            ports[value] = None
            if not (value.is_graph_output() or value.is_graph_input()):
                value.name, number = editor.fresh(f"{output.name}_{number}"), number + 1
    body = extract_nodes(model, [node for node in graph if node not in host], inputs, [*ports])
    return body, extract_nodes(model, host, [*ports, *direct], [*graph.outputs])
