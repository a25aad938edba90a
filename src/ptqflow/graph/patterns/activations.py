"""Match GELU, SiLU and hard-swish in any exported form, by evaluating nodes at test points."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import scipy

from ptqflow.graph import edit, roles
from ptqflow.graph.patterns.match import Function, Match, next_node

GELU_OPERATORS = ("Gelu", "com.microsoft.Gelu", "com.microsoft.FastGelu", "com.microsoft.BiasGelu")
# The test points cover the curved part of every activation function that is matched.
POINTS = np.linspace(-6, 6, 25)
# The tolerance allows for constants that were rounded to float16.
TOLERANCE = 2e-3
# The most nodes to evaluate, which keeps matching fast. The longest known form has about ten.
MAX_NODES = 20
UFUNCS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": lambda x: scipy.special.erf(x),  # SciPy imports `special` slowly, on first use.
    "Exp": np.exp,
    "Log": np.log,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


def gelu(node: ir.Node) -> Match | None:
    """Match GELU or QuickGelu. The tanh approximation is close enough to match as exact GELU."""
    if edit.kind(node) in GELU_OPERATORS:
        adds_a_bias = edit.optional(node, 1) is not None
        return Match(edit.operand(node), (node,), None if adds_a_bias else _gelu)
    return computing(node, _gelu, lambda x: x * _sigmoid(1.702 * x))


def is_exact_gelu(match: Match) -> bool:
    return match.function is _gelu


def silu(node: ir.Node) -> Match | None:
    return _gated(node, "Sigmoid") or computing(node, lambda x: x * _sigmoid(x))


def hard_swish(node: ir.Node) -> Match | None:
    return _gated(node, "HardSigmoid") or computing(node, lambda x: x * np.clip(x / 6 + 0.5, 0, 1))


def _gelu(x: np.ndarray) -> np.ndarray:
    return np.asarray(x * scipy.special.ndtr(x))


def _gated(first: ir.Node, kind: str) -> Match | None:
    """Match x * gate(x) with a `kind` node as the gate, or equalization's x * gate(x * factors)."""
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


def unary_function(node: ir.Node) -> Function | None:
    """Return a NumPy version of an activation operator such as Sigmoid or Clip, or else None."""
    if edit.kind(node) == "Sigmoid":
        return _sigmoid
    if edit.kind(node) == "HardSigmoid":
        alpha, beta = roles.hard_sigmoid_terms(node)
        return lambda x: np.clip(alpha * x + beta, 0, 1)
    if edit.kind(node) in ("Swish", "com.microsoft.QuickGelu"):
        slope = edit.attribute(node, "alpha", 1.0 if node.op_type == "Swish" else 1.702)
        return lambda x: x * _sigmoid(slope * x)
    if edit.kind(node) == "Softplus":
        return lambda x: np.logaddexp(0, x)
    if bounds := roles.clamp_bounds(node):
        return lambda x: np.clip(x, *bounds)
    return None


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def computing(first: ir.Node, *functions: Function) -> Match | None:
    """Match nodes, starting at `first`, that compute f(x) for any f in `functions`.

    A constant multiple of f(x) matches too, since a final factor, such as GELU's 0.5, may have been
    folded into the next layer's weights.
    """
    sources = set(edit.activations(first))
    if len(sources) != 1 or not (edit.kind(first) in UFUNCS or unary_function(first)):
        return None
    (x,) = sources
    values, scaled_match = _evaluate(x), None
    for value, actual in list(values.items())[1:]:
        for function in functions:
            expected = function(POINTS)
            factor = actual @ expected / (expected @ expected)
            if not np.abs(actual - factor * expected).max() < TOLERANCE * factor:
                continue
            nodes = _upstream(value, values)
            if first in nodes and abs(factor - 1) < TOLERANCE:
                return Match(x, nodes, function)
            if first in nodes and scaled_match is None:
                scaled_match = Match(x, nodes, function, factor=float(factor))
    return scaled_match


def _evaluate(x: ir.Value) -> dict[ir.Value, np.ndarray]:
    """Set x to POINTS, and compute the tensors that depend only on x and on scalars."""
    values, queue = {x: POINTS}, [x]
    for value in queue:
        for node in value.consumers():
            if len(values) > MAX_NODES:
                return values
            if node.graph is not x.graph or node.outputs[0] in values:
                continue
            with np.errstate(all="ignore"):
                result = _apply(node, values)
            if result is not None and np.isfinite(result).all():
                values[node.outputs[0]] = np.asarray(result, np.float64).clip(-1e30, 1e30)
                queue.append(node.outputs[0])
    return values


def _apply(node: ir.Node, values: dict[ir.Value, np.ndarray]) -> np.ndarray | None:
    if function := unary_function(node):
        return function(values[edit.operand(node)])
    if edit.kind(node) not in UFUNCS:
        return None
    operands = [values.get(v, edit.scalar(v)) for v in node.inputs if v is not None]
    if any(operand is None for operand in operands):
        return None
    return np.asarray(UFUNCS[node.op_type](*operands))


def _upstream(result: ir.Value, values: dict[ir.Value, np.ndarray]) -> tuple[ir.Node, ...]:
    needed, nodes = {result}, []
    for value in reversed(list(values)[1:]):
        if value in needed:
            nodes.append(edit.producer(value))
            needed.update(edit.activations(nodes[-1]))
    return tuple(reversed(nodes))
