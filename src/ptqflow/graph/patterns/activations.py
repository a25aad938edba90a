"""Match GELU, SiLU and hard-swish."""

import numpy as np
import onnx_ir as ir
from scipy import special

from ptqflow.graph import edit
from ptqflow.graph.patterns.elementwise import computing, sigmoid, unary_function
from ptqflow.graph.patterns.match import Match, next_node

GELU_OPERATORS = ("Gelu", "com.microsoft.Gelu", "com.microsoft.FastGelu", "com.microsoft.BiasGelu")


def gelu(node: ir.Node) -> Match | None:
    """Match GELU. Its Tanh form is within the tolerance of the exact one, but QuickGelu is not."""
    if edit.kind(node) in GELU_OPERATORS:
        adds_a_bias = edit.optional(node, 1) is not None
        return Match(edit.operand(node), (node,), None if adds_a_bias else _gelu)
    return computing(node, _gelu, lambda x: x * sigmoid(1.702 * x))


def is_exact_gelu(match: Match) -> bool:
    return match.function is _gelu


def silu(node: ir.Node) -> Match | None:
    return _gated(node, "Sigmoid") or computing(node, lambda x: x * sigmoid(x))


def hard_swish(node: ir.Node) -> Match | None:
    return _gated(node, "HardSigmoid") or computing(node, lambda x: x * np.clip(x / 6 + 0.5, 0, 1))


def _gelu(x: np.ndarray) -> np.ndarray:
    return np.asarray(x * special.ndtr(x))


def _gated(first: ir.Node, kind: str) -> Match | None:
    """Match x * gate(x), or the x * gate(x * factors) that equalization writes."""
    is_scaled = edit.kind(first) == "Mul"
    gate = next_node(first, kind) if is_scaled else first
    if gate is None or edit.kind(gate) != kind or len(sources := edit.activations(first)) != 1:
        return None
    x, product = sources[0], next_node(gate, "Mul")
    if product is None or x not in product.inputs:
        return None
    if is_scaled:
        return Match(x, (first, gate, product))
    gate_function = unary_function(gate)
    assert gate_function is not None
    return Match(x, (gate, product), lambda x: x * gate_function(x), gate)
