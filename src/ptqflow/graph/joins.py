"""Where a model's output is put together from values of different kinds, such as boxes and scores.

Values are joined by Concat and Scatter, or given unlike sizes by a vector of constants or by a
layer's rows of weights. From there they are carried to the output.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.core.parts import unlike_channels
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer

PICKING = frozenset({"Compress", "GatherElements", "GatherND"})
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
# Each element of their result stands where it stood in their input.
IN_PLACE = ARITHMETIC | {"Cast", "Clip", "Identity", "Relu"}


def carried_inputs(node: ir.Node) -> list[int]:
    """The inputs whose elements come out of a node unmixed with each other."""
    kind = edit.kind(node)
    if kind == "Concat":
        return list(range(len(node.inputs)))
    if kind in ("ScatterND", "ScatterElements"):
        return [0, 2] if edit.attribute(node, "reduction", "none") == "none" else []
    if kind in ARITHMETIC:
        varying = [index for index in (0, 1) if _constant(node, index) is None]
        return varying if len(varying) == 1 else []
    moves = roles.moves_values(node) and kind != "MaxPool"
    return [0] if moves or kind in PICKING or kind in IN_PLACE else []


def output_tails(graph: ir.Graph) -> list[ir.Node]:
    """In running order, the nodes whose results are carried to an output."""
    reaching, nodes = set(graph.outputs), []
    for node in reversed(graph):
        if not reaching.isdisjoint(node.outputs):
            nodes.append(node)
            reaching.update(edit.operand(node, index) for index in carried_inputs(node))
    return nodes[::-1]


def has_unlike_gains(node: ir.Node) -> bool:
    """Whether a node scales its channels very differently."""
    kind, gains = edit.kind(node), None
    if (layer := Layer.of(node)) is not None and layer.is_plain:
        gains = np.linalg.norm(layer.matrix(), axis=2)
    elif kind in ("Mul", "Div") and (carried := carried_inputs(node)):
        gains = _constant(node, 1 - carried[0])
    if gains is None or not np.isfinite(gains).all():
        return False
    return unlike_channels(np.abs(gains.astype(np.float64)).reshape(-1)) is not None


def _constant(node: ir.Node, index: int) -> np.ndarray | None:
    """Also from a Constant node, since the user's own model is not normalized."""
    tensor = ir.convenience.get_const_tensor(edit.operand(node, index))
    return None if tensor is None else tensor.numpy()
