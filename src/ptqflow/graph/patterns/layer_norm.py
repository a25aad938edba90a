"""Match LayerNorm: the operator, or (x - mean) / sqrt(variance + epsilon) * gain + bias."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.patterns.match import Match, next_node, value_consumers

ROOTS = ("Sqrt", "Pow")


def layer_norm(node: ir.Node) -> Match | None:
    if edit.kind(node) == "LayerNormalization":
        return Match(edit.operand(node), (node,))
    if edit.kind(node) != "ReduceMean":
        return None
    # Code that writes x - mean twice is exported with two Subs.
    x, mean = edit.operand(node), node.outputs[0]
    subs = [n for n in mean.consumers() if edit.kind(n) == "Sub" and tuple(n.inputs) == (x, mean)]
    centred = [sub.outputs[0] for sub in subs]
    square = next((n for v in centred for n in value_consumers(v) if roles.is_square(n)), None)
    if square is None or not (variance := next_node(square, "ReduceMean")):
        return None
    nodes = [node, *subs, square, variance]
    _take_with_constant(nodes, "Add")
    if not _take_division(nodes, centred):
        return None
    _take_with_constant(nodes, "Mul")
    _take_with_constant(nodes, "Add")
    return Match(x, tuple(nodes))


class Terms(NamedTuple):
    gain: np.ndarray
    bias: np.ndarray
    epsilon: float


def terms_of(match: Match) -> Terms | None:
    """Return the terms, or None unless they are constant and only the last axis is normalized."""
    first, shape = match.nodes[0], match.input.shape
    means = [node for node in match.nodes if node.op_type in ("ReduceMean", "LayerNormalization")]
    last = (-1,) if shape is None else (-1, len(shape) - 1)
    if not all(len(axes := _axes(node)) == 1 and axes[0] in last for node in means):
        return None
    if first.op_type == "LayerNormalization":
        if len(edit.activations(first)) > 1 or any(value.uses() for value in first.outputs[1:]):
            return None
        gain, bias = (edit.constant(edit.optional(first, index)) for index in (1, 2))
        epsilon = edit.attribute(first, "epsilon", 1e-5)
    else:
        root = next(n for n in match.nodes[match.nodes.index(means[1]) :] if n.op_type in ROOTS)
        cut = match.nodes.index(root)
        upstream, downstream = match.nodes[:cut], match.nodes[cut:]
        gain, bias = _constant_in(downstream, "Mul"), _constant_in(downstream, "Add")
        epsilon = _constant_in(upstream, "Add")
    lengths = [shape[-1] if shape else None, *(a.size for a in (gain, bias) if a is not None)]
    channels = max((length for length in lengths if isinstance(length, int)), default=1)
    terms = [1 if gain is None else gain, 0 if bias is None else bias]
    is_plain = all(np.size(a) == 1 or np.shape(a)[-1] == np.size(a) == channels for a in terms)
    if channels == 1 or not is_plain or np.size(epsilon) > 1:
        return None
    gain, bias = (np.broadcast_to(np.float32(a).reshape(-1), channels) for a in terms)
    return Terms(gain, bias, 0.0 if epsilon is None else float(np.asarray(epsilon).item()))


def _axes(node: ir.Node) -> list[int]:
    if node.op_type == "LayerNormalization":
        return [edit.attribute(node, "axis", -1)]
    as_input = edit.constant(edit.optional(node, 1))
    return list(edit.attribute(node, "axes", ()) if as_input is None else as_input)


def _constant_in(nodes: Sequence[ir.Node], kind: str) -> np.ndarray | None:
    return next((a for node in nodes if node.op_type == kind for a in edit.constants(node)), None)


def _take_with_constant(nodes: list[ir.Node], kind: str) -> None:
    if (node := next_node(nodes[-1], kind)) and len(edit.activations(node)) == 1:
        nodes.append(node)


def _take_division(nodes: list[ir.Node], centred: list[ir.Value]) -> bool:
    """Append to `nodes` the division by sqrt(variance), in any form. Return True if it is found."""
    if not (root := next_node(nodes[-1], *ROOTS)):
        return False
    exponent = 0.5 if root.op_type == "Sqrt" else edit.scalar(root.inputs[1])
    nodes.append(root)
    inverse = next_node(root, "Reciprocal", "Div")
    is_inverse = inverse and (
        inverse.op_type == "Reciprocal" or edit.scalar(inverse.inputs[0]) == 1
    )
    if inverse and is_inverse and exponent == 0.5:
        exponent = -0.5
        nodes.append(inverse)
    last = next_node(nodes[-1], "Div" if exponent == 0.5 else "Mul")
    if last is None or exponent not in (0.5, -0.5):
        return False
    if set(centred).isdisjoint(last.inputs[:1] if last.op_type == "Div" else last.inputs):
        return False
    nodes.append(last)
    return True
