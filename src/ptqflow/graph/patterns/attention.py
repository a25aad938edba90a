"""Match attention: softmax(query x key, with any scale and mask) x value.

The match leaves out the projections, which are ordinary layers, and the nodes that build the mask,
which many attention blocks often share.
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
# Operators that may scale or mask the Softmax's input (the scores) and its output (the weights).
ON_SCORES = ("Add", "Cast", "Clip", "Div", "Max", "Mul", "Reshape", "Sub", "Tanh", "Where")
ON_WEIGHTS = ("Cast", "Mul", "Reshape", "Where")
# The most such operators in a row, on either side of the Softmax.
MAX_STEPS = 8


def attention(node: ir.Node) -> Match | None:
    if edit.kind(node) in OPERATORS:
        return Match(edit.operand(node), (node,))
    if not _is_product(node):
        return None
    scores = _chain(node, ON_SCORES)
    if not (softmax := next_node(scores[-1], "Softmax")):
        return None
    weights = _chain(softmax, ON_WEIGHTS)
    if guard := _nan_guard(weights[-1].outputs[0]):
        weights += [guard[0], *_chain(guard[1], ON_WEIGHTS)]
    # `next_node` is too strict here, because the weights may also be a model output.
    consumers = weights[-1].outputs[0].consumers()
    product = next((n for n in consumers if n.graph is node.graph and _is_product(n)), None)
    if product is None:
        return None
    scales = [_scaling_node(edit.operand(node, index)) for index in (0, 1)]
    query = edit.activations(scales[0])[0] if scales[0] else edit.operand(node)
    return Match(query, (*filter(None, scales), *scores, *weights, product))


def _is_product(node: ir.Node) -> bool:
    """Whether the node could be one of attention's two products. The query may be a constant."""
    if edit.kind(node) not in ("MatMul", "Einsum") or len(node.inputs) != 2:
        return False
    layer = Layer.of(node)
    return layer is None or not layer.is_plain


def _chain(first: ir.Node, kinds: tuple[str, ...]) -> list[ir.Node]:
    nodes = [first]
    while len(nodes) <= MAX_STEPS and (node := next_node(nodes[-1], *kinds)):
        nodes.append(node)
    return nodes


def _nan_guard(weights: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    """Match Where(IsNaN(weights), 0, weights), with which PyTorch zeroes fully masked rows."""
    for node in value_consumers(weights):
        where = next_node(node, "Where") if edit.kind(node) == "IsNaN" else None
        if where is not None and where.inputs[2] is weights:
            return node, where
    return None


def _scaling_node(value: ir.Value) -> ir.Node | None:
    """Return the node that scales a query or key, which some exports do before the product."""
    node = value.producer()
    if node is None or edit.kind(node) not in ("Mul", "Div") or not edit.only_consumer(value):
        return None
    by_scalar = any(edit.scalar(operand) is not None for operand in node.inputs)
    return node if by_scalar and edit.activations(node) else None
