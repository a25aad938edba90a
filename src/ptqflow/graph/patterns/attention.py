"""Attention: softmax(query x key, with any scale and mask) x value.

The projections before and after it are layers of their own, and the nodes that make a mask often
serve many heads, so neither is part of it.
"""

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.graph.patterns.match import Match, next_node, value_consumers

OPERATORS = (
    "Attention",
    "com.microsoft.Attention",
    "com.microsoft.GroupQueryAttention",
    "com.microsoft.MultiHeadAttention",
)
# They scale, mask, cap or regroup the scores.
ON_SCORES = ("Add", "Cast", "Clip", "Div", "Max", "Mul", "Reshape", "Sub", "Tanh", "Where")
ON_WEIGHTS = ("Cast", "Mul", "Reshape", "Where")
MAX_STEPS = 8


def attention(node: ir.Node) -> Match | None:
    if edit.kind(node) in OPERATORS:
        return Match(edit.operand(node), (node,))
    if not _is_product(node):
        return None
    scores = _run(node, ON_SCORES)
    if not (softmax := next_node(scores[-1], "Softmax")):
        return None
    weights = _run(softmax, ON_WEIGHTS)
    if guard := _nan_guard(weights[-1].outputs[0]):
        weights += [guard[0], *_run(guard[1], ON_WEIGHTS)]
    # The weights may also be an output of the model.
    consumers = weights[-1].outputs[0].consumers()
    product = next((n for n in consumers if n.graph is node.graph and _is_product(n)), None)
    if product is None:
        return None
    scales = [_scaling(edit.operand(node, index)) for index in (0, 1)]
    query = edit.activations(scales[0])[0] if scales[0] else edit.operand(node)
    return Match(query, (*filter(None, scales), *scores, *weights, product))


def _is_product(node: ir.Node) -> bool:
    """Learned queries are constants, but no matrix of weights."""
    if edit.kind(node) not in ("MatMul", "Einsum") or len(node.inputs) != 2:
        return False
    layer = Layer.of(node)
    return layer is None or not layer.is_plain


def _run(first: ir.Node, kinds: tuple[str, ...]) -> list[ir.Node]:
    nodes = [first]
    while len(nodes) <= MAX_STEPS and (node := next_node(nodes[-1], *kinds)):
        nodes.append(node)
    return nodes


def _nan_guard(weights: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    """torch zeroes the rows that a mask hides wholly: Where(IsNaN(weights), 0, weights)."""
    for node in value_consumers(weights):
        where = next_node(node, "Where") if edit.kind(node) == "IsNaN" else None
        if where is not None and where.inputs[2] is weights:
            return node, where
    return None


def _scaling(value: ir.Value) -> ir.Node | None:
    """The scale may also be applied to the query, or its root to both query and key."""
    node = value.producer()
    if node is None or edit.kind(node) not in ("Mul", "Div") or not edit.only_consumer(value):
        return None
    by_scalar = any(edit.scalar(operand) is not None for operand in node.inputs)
    return node if by_scalar and edit.activations(node) else None
