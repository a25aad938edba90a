"""LayerNorm: its operator, or (x - mean) / sqrt(variance + epsilon) with any gain and bias."""

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.patterns.match import Match, next_node, value_consumers


def layer_norm(node: ir.Node) -> Match | None:
    if edit.kind(node) == "LayerNormalization":
        return Match(edit.operand(node), (node,))
    if edit.kind(node) != "ReduceMean":
        return None
    # Code that writes x - mean twice is exported with two Subs.
    x, mean = edit.operand(node), node.outputs[0]
    subs = [n for n in mean.consumers() if edit.kind(n) == "Sub" and tuple(n.inputs) == (x, mean)]
    centred = [sub.outputs[0] for sub in subs]
    square = next((n for v in centred for n in value_consumers(v) if _squares(n, v)), None)
    if square is None or not (variance := next_node(square, "ReduceMean")):
        return None
    nodes = [node, *subs, square, variance]
    _take_with_constant(nodes, "Add")
    if not _take_division(nodes, centred):
        return None
    _take_with_constant(nodes, "Mul")
    _take_with_constant(nodes, "Add")
    return Match(x, tuple(nodes))


def _squares(node: ir.Node, value: ir.Value) -> bool:
    if edit.kind(node) == "Pow":
        return edit.scalar(node.inputs[1]) == 2
    return edit.kind(node) == "Mul" and set(node.inputs) == {value}


def _take_with_constant(nodes: list[ir.Node], kind: str) -> None:
    if (node := next_node(nodes[-1], kind)) and len(edit.activations(node)) == 1:
        nodes.append(node)


def _take_division(nodes: list[ir.Node], centred: list[ir.Value]) -> bool:
    """A Div by the root, or a Mul by its reciprocal."""
    if not (root := next_node(nodes[-1], "Sqrt", "Pow")):
        return False
    exponent = 0.5 if root.op_type == "Sqrt" else edit.scalar(root.inputs[1])
    nodes.append(root)
    inverse = next_node(root, "Reciprocal", "Div")
    if inverse and exponent == 0.5 and edit.activations(inverse) == [root.outputs[0]]:
        exponent = -0.5
        nodes.append(inverse)
    last = next_node(nodes[-1], "Div" if exponent == 0.5 else "Mul")
    if last is None or exponent not in (0.5, -0.5) or set(centred).isdisjoint(last.inputs):
        return False
    nodes.append(last)
    return True
