"""Gradient rules for common operators, in numpy.

A rule takes the node, its inputs x, its first output y, the gradient g at y, and an input's index.
It returns the gradient at x[index]. The caller sums that over any axes that were broadcast.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.sensitivity import fused
from ptqflow.calibration.sensitivity.windows import Windows
from ptqflow.graph import edit

Inputs = list[Any]
# If a rule returns None, backward.py differentiates the node numerically instead.
Rule = Callable[[ir.Node, Inputs, np.ndarray, np.ndarray, int], np.ndarray | None]
# For these operators the rule gives the gradient at the first input only, not at the weights.
WITH_WEIGHTS = frozenset({"Conv", "ConvTranspose"})
NORMS = "LayerNormalization InstanceNormalization RMSNormalization SimplifiedLayerNormalization"
# These normalize the sum of their first two inputs and a bias. Their fourth output is that sum.
SKIP_NORMS = "com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization"


def _conv(node: ir.Node, x: Inputs, _: np.ndarray, g: np.ndarray, __: int) -> np.ndarray:
    weight, groups = x[1], edit.attribute(node, "group", 1)
    windows = Windows(node, weight.shape[2:], x[0].shape, g.shape[2:])
    padded = windows.blank(x[0].shape[:2])
    if weight.shape[:2] == (groups, 1):  # Depthwise.
        taps = weight.reshape(groups, -1).T.reshape(-1, groups, *[1] * (g.ndim - 2))
        for view, tap in zip(windows.taps(padded), taps, strict=True):
            view += g * tap
    else:
        matrix = weight.reshape(groups, len(weight) // groups, -1).mT
        columns = matrix @ g.reshape(len(g), groups, matrix.shape[2], -1)
        columns = columns.reshape(*x[0].shape[:2], -1, *g.shape[2:])
        for tap, view in enumerate(windows.taps(padded)):
            view += columns[:, :, tap]
    return np.asarray(padded[windows.inside])


def _conv_transpose(node: ir.Node, x: Inputs, _: np.ndarray, g: np.ndarray, __: int) -> np.ndarray:
    weight, groups = x[1], edit.attribute(node, "group", 1)
    windows = Windows(node, weight.shape[2:], g.shape, x[0].shape[2:])
    matrix = weight.reshape(groups, len(weight) // groups, -1)
    columns = np.stack(list(windows.taps(windows.padded(g))), axis=2)
    return np.reshape(matrix @ columns.reshape(len(g), groups, matrix.shape[2], -1), x[0].shape)


def _matmul(_: ir.Node, x: Inputs, y: np.ndarray, g: np.ndarray, index: int) -> np.ndarray | None:
    if min(x[0].ndim, x[1].ndim) < 2:
        return None
    return np.asarray(x[0].mT @ g if index else g @ x[1].mT)


def _gemm(node: ir.Node, x: Inputs, _: np.ndarray, g: np.ndarray, index: int) -> np.ndarray:
    if index == 2:
        return np.asarray(g * edit.attribute(node, "beta", 1.0))
    flipped = [edit.attribute(node, key) for key in ("transA", "transB")]
    a, b = (term.T if flip else term for term, flip in zip(x[:2], flipped, strict=True))
    result = (a.T @ g if index else g @ b.T) * edit.attribute(node, "alpha", 1.0)
    return np.asarray(result.T if flipped[index] else result)


def _pool(node: ir.Node, x: Inputs, y: np.ndarray, g: np.ndarray, _: int) -> np.ndarray:
    kernel = edit.attribute(node, "kernel_shape")
    windows = Windows(node, kernel, x[0].shape, g.shape[2:])
    padded = windows.blank(x[0].shape[:2])
    if node.op_type == "AveragePool":
        for view in windows.taps(padded):
            view += g / math.prod(kernel)
    else:
        # A window's gradient goes to the first of its elements that equals the maximum.
        remaining, values = g.copy(), windows.taps(windows.padded(x[0], -np.inf))
        for view, tap in zip(windows.taps(padded), values, strict=True):
            taken = remaining * (tap == y)
            view += taken
            remaining -= taken
    return np.asarray(padded[windows.inside])


def _reduce(node: ir.Node, x: Inputs, y: np.ndarray, g: np.ndarray, _: int) -> np.ndarray:
    if y.ndim < x[0].ndim:
        listed = x[1] if len(x) > 1 and x[1] is not None else edit.attribute(node, "axes", ())
        axes = tuple(map(int, listed)) or tuple(range(x[0].ndim))
        y, g = np.expand_dims(y, axes), np.expand_dims(g, axes)
    derivatives: dict[str, Callable[[], Any]] = {
        "Sum": lambda: 1,
        "Mean": lambda: y.size / x[0].size,
        "AveragePool": lambda: y.size / x[0].size,
        "SumSquare": lambda: 2 * x[0],
        "L2": lambda: x[0] / y,
    }
    kind = node.op_type.removeprefix("Reduce").removeprefix("Global")
    # The other kinds select a maximum or a minimum.
    derivative = derivatives[kind]() if kind in derivatives else x[0] == y
    return np.broadcast_to(g * derivative, x[0].shape)


def _softmax(node: ir.Node, _: Inputs, y: np.ndarray, g: np.ndarray, __: int) -> np.ndarray:
    axis = edit.attribute(node, "axis", -1)
    if node.op_type == "LogSoftmax":
        return np.asarray(g - np.exp(y) * g.sum(axis, keepdims=True))
    product = g * y
    return np.asarray(product - y * product.sum(axis, keepdims=True))


def _skip_norm(
    node: ir.Node, x: Inputs, y: np.ndarray, g: np.ndarray, index: int
) -> np.ndarray | None:
    bias = x[3:] if "Simplified" in node.op_type else x[4:]
    total = sum(term for term in (*x[:2], *bias) if term is not None)
    return _norm(node, [total, x[2]], y, g, 0) if index < 2 else None


def _norm(node: ir.Node, x: Inputs, _: np.ndarray, g: np.ndarray, index: int) -> np.ndarray | None:
    if index:
        return None
    if node.op_type == "InstanceNormalization":
        first, scale = 2, x[1].reshape(-1, *[1] * (g.ndim - 2))
    else:
        first, scale = edit.attribute(node, "axis", -1) % g.ndim, x[1]

    def mean(array: np.ndarray) -> Any:
        return array.mean(tuple(range(first, g.ndim)), keepdims=True)

    def centre(array: np.ndarray) -> Any:
        is_rms_norm = "RMS" in node.op_type or "Simplified" in node.op_type
        return array if is_rms_norm else array - mean(array)

    centred, scaled = centre(x[0]), g * scale
    variance = mean(np.square(centred)) + edit.attribute(node, "epsilon", 1e-5)
    through_variance = centred * (mean(scaled * centred) / variance)
    return np.asarray((centre(scaled) - through_variance) / np.sqrt(variance))


def _transpose(node: ir.Node, x: Inputs, _: np.ndarray, g: np.ndarray, __: int) -> np.ndarray:
    return g.transpose(np.argsort(edit.attribute(node, "perm", range(g.ndim)[::-1])))


def _concat(node: ir.Node, x: Inputs, _: np.ndarray, g: np.ndarray, index: int) -> np.ndarray:
    axis = edit.attribute(node, "axis")
    return np.split(g, np.cumsum([part.shape[axis] for part in x]), axis)[index]


def _elementwise(derivative: Callable[[Inputs, np.ndarray, int], Any]) -> Rule:
    return lambda _, x, y, g, index: g * derivative(x, y, index)


def _for(kinds: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(kinds.split(), rule)


RULES: dict[str, Rule] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Transpose": _transpose,
    "Concat": _concat,
    **_for("AveragePool MaxPool", _pool),
    **_for("GlobalAveragePool GlobalMaxPool", _reduce),
    **_for("ReduceMean ReduceSum ReduceSumSquare ReduceL2 ReduceMax ReduceMin", _reduce),
    **_for("Softmax LogSoftmax", _softmax),
    **_for(NORMS, _norm),
    **_for(SKIP_NORMS, _skip_norm),
    **_for("RotaryEmbedding com.microsoft.RotaryEmbedding", fused.rotary_embedding),
    "com.microsoft.GroupQueryAttention": fused.group_query_attention,
    **_for("Reshape Flatten Squeeze Unsqueeze", lambda _, x, y, g, i: g.reshape(x[0].shape)),
    **_for("Add Sum Cast Dropout Expand Identity", lambda _, x, y, g, i: g),
    "Sub": lambda _, x, y, g, index: -g if index else g,
    "Mul": _elementwise(lambda x, y, index: x[1 - index]),
    "Div": _elementwise(lambda x, y, index: -y / x[1] if index else 1 / x[1]),
    "Where": _elementwise(lambda x, y, index: x[0] if index == 1 else ~x[0]),
    "Relu": _elementwise(lambda x, y, _: y > 0),
    **_for("Clip Min Max", _elementwise(lambda x, y, index: y == x[index])),
    "Sigmoid": _elementwise(lambda x, y, _: y * (1 - y)),
    "Tanh": _elementwise(lambda x, y, _: 1 - np.square(y)),
    "Erf": _elementwise(lambda x, y, _: np.exp(-np.square(x[0])) * (2 / math.sqrt(math.pi))),
    "Exp": _elementwise(lambda x, y, _: y),
    # These need a rule because they are steep near zero, where finite differences are inaccurate.
    "Log": _elementwise(lambda x, y, _: 1 / x[0]),
    "Sqrt": _elementwise(lambda x, y, _: 0.5 / y),
    "Reciprocal": _elementwise(lambda x, y, _: -np.square(y)),
    "Pow": _elementwise(lambda x, y, index: y * np.log(x[0]) if index else x[1] * y / x[0]),
}
