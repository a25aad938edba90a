"""Which nodes share one of LiteRT's kernels, and what those kernels demand of the scales.

The plan and the writer both ask here, so the Q/DQ model rounds exactly where the file does.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ptqflow.core.quant_params import QuantParams, common_step
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer, layer_upstream
from ptqflow.graph.patterns.activations import is_exact_gelu
from ptqflow.graph.patterns.match import Match

# The scale and zero point that the specification dictates for these operators' results.
FIXED_GRIDS = {
    "Sigmoid": (1 / 256, -128),
    "Softmax": (1 / 256, -128),
    "Tanh": (1 / 128, 0),
    "LogSoftmax": (16 / 256, 127),
}
# A kernel multiplies its integer result by the result's step over the output's scale. XNNPACK
# refuses a multiplier of 256. A quarter of that leaves room for refinement to change the weights.
MAX_MULTIPLIER = 64
# A bias may fill half of the int32 sums.
MAX_BIAS = 2**30

Terms = tuple[ir.Value, np.ndarray, np.ndarray]
Lookup = Callable[[ir.Value | None], np.ndarray | None]


def is_one_operator(match: Match) -> bool:
    """Tell whether LiteRT's GELU or HARD_SWISH computes a pattern."""
    inner = (node.outputs[0] for node in match.nodes[:-1])
    if any(v.is_graph_output() or not {*v.consumers()} <= {*match.nodes} for v in inner):
        return False
    if match.name == "hard-swish" and match.gate:
        return bool(np.allclose(roles.hard_sigmoid_terms(match.gate), (1 / 6, 0.5)))
    return is_exact_gelu(match)


def varying_axes(array: np.ndarray) -> list[int]:
    return [axis for axis in range(array.ndim) if np.ptp(array, axis).any()]


def affine_terms(node: ir.Node, array: Lookup = edit.constant) -> Terms | None:
    """Return (x, factors, offsets) if a node needs no rounded constant to compute them.

    That is a BatchNorm, a HardSigmoid but for its clamp, a Neg, a Div by a constant, or a Mul by
    one factor for each channel.
    """
    kind, zero = edit.kind(node), np.array(0.0)
    if kind in ("HardSigmoid", "Neg"):
        factor, offset = (-1, 0) if kind == "Neg" else roles.hard_sigmoid_terms(node)
        return edit.operand(node), np.array(factor), np.array(offset)
    if kind not in ("Mul", "Div", "BatchNormalization"):
        return None
    x, *others = node.inputs
    if kind == "Mul" and array(x) is not None:
        x, *others = node.inputs[::-1]
    terms = [np.float64(term) for term in map(array, others) if term is not None]
    if x is None or len(terms) < len(others) or edit.attribute(node, "training_mode"):
        return None
    if kind == "BatchNormalization":
        gain, shift, mean, variance = terms
        factors = gain / np.sqrt(variance + edit.attribute(node, "epsilon", 1e-5))
        return x, np.asarray(factors), np.asarray(shift - mean * factors)
    factors = np.asarray(1 / terms[0] if kind == "Div" else terms[0])
    # A detector's strides are exact in a plain MUL, which needs no scale for each anchor.
    is_by_channel = len(varying_axes(factors)) < 2 and not common_step(factors)
    return (x, factors, zero) if kind == "Div" or is_by_channel else None


def feeds_gate(node: ir.Node) -> bool:
    """Recognize a Mul that a HardSigmoid takes in for free, such as the one equalization adds."""
    is_gated = edit.kind(edit.only_consumer(node.outputs[0])) == "HardSigmoid"
    return is_gated and edit.kind(node) == "Mul" and affine_terms(node) is not None


def limit_multipliers(graph: ir.Graph, grids: dict[ir.Value, QuantParams]) -> None:
    """Coarsen each grid that is far finer than its kernel computes, as after a dead Relu."""
    for node in graph:
        layer = Layer.of(node)
        grid = grids.get(layer.output if layer else node.outputs[0])
        if grid is not None and (scale := _step(node, grids) / MAX_MULTIPLIER) > grid.scale:
            coarser = replace(grid, scale=np.array(scale, np.float32))
            grids |= {value: coarser for value, other in grids.items() if other is grid}


def _step(node: ir.Node, grids: dict[ir.Value, QuantParams]) -> float:
    """Return the real value of one unit of a kernel's integer result."""
    scales = [float(grids[value].scale) for value in node.inputs if value in grids]
    if not scales or node.op_type in (*FIXED_GRIDS, "Exp"):
        return 0.0
    layer = Layer.of(node)
    if terms := (layer.input, layer.matrix(), layer.bias()) if layer else affine_terms(node):
        _, weights, bias = terms
        least = 0 if bias is None else np.abs(bias).max() / MAX_BIAS
        return float(max(scales[0] * np.abs(weights).max() / 127, least))
    if layer_upstream(node.outputs[0]):
        return 0.0
    for gate in node.predecessors():
        if edit.kind(gate) == "HardSigmoid" and (x := edit.operand(gate)) in node.inputs:
            return float(grids[x].scale)  # HARD_SWISH counts in the steps of its input.
    if node.op_type == "Pow":
        return scales[0] ** 2
    return math.prod(scales) if node.op_type in ("Mul", "MatMul") else max(scales)
