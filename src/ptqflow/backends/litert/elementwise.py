"""Write arithmetic, activation functions and reductions, in whatever order the input is stored."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ptqflow.backends.litert import kernels, tensors
from ptqflow.backends.litert.layers import PLAIN, as_picture, operands
from ptqflow.backends.litert.source import INT8, Source, UnwritableError
from ptqflow.backends.litert.tensors import Grid, Shape, Tensor
from ptqflow.backends.litert.views import View, pick
from ptqflow.core.quant_params import Scheme
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import layer_upstream
from ptqflow.graph.patterns.match import Match

FUNCTIONS = {"Abs": "ABS", "Exp": "EXP", "Sigmoid": "LOGISTIC", "Tanh": "TANH"}
BINARY = {"Add": "ADD", "Sum": "ADD", "Sub": "SUB", "Mul": "MUL", "PRelu": "PRELU"}
BINARY |= {"Max": "MAXIMUM", "Min": "MINIMUM"}
REDUCTIONS = {
    "GlobalAveragePool": "MEAN",
    "GlobalMaxPool": "REDUCE_MAX",
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN",
    # The reference kernel of SUM gave wrong results in LiteRT 2.3, so a mean is multiplied.
    "ReduceSum": "MEAN",
}
# For the bounds that LiteRT has a name for: the operator, and its code as a fused activation.
CLAMPS = {(0.0, math.inf): ("RELU", 1), (-1.0, 1.0): ("RELU_N1_TO_1", 2), (0.0, 6.0): ("RELU6", 3)}
FUSING = ("CONV_2D", "DEPTHWISE_CONV_2D", "ADD")


def _apply(operator: str, view: View, grid: Grid, **options: object) -> View:
    y = tensors.compute(operator, [view.tensor], view.tensor.shape, grid, **options)
    return replace(view, tensor=y)


def function(source: Source, node: ir.Node) -> View:
    return _apply(FUNCTIONS[node.op_type], source.input(node), source.grid(node))


def leaky_relu(source: Source, node: ir.Node) -> View:
    alpha = edit.attribute(node, "alpha", 0.01)
    return _apply("LEAKY_RELU", source.input(node), source.grid(node), alpha=alpha)


def square(source: Source, node: ir.Node) -> View:
    if not roles.is_square(node):
        raise UnwritableError("with an exponent other than 2")
    x = (view := source.input(node)).tensor
    return replace(view, tensor=tensors.compute("MUL", [x, x], x.shape, source.grid(node)))


def pattern(source: Source, match: Match) -> View:
    """Write a hard-swish or a GELU as one operator."""
    x, last = source.views[match.input], match.nodes[-1]
    grid = source.grid(last)
    if match.gate:
        return _apply("HARD_SWISH", x, grid)
    approximate = edit.attribute(last, "approximate") == "tanh"
    return _multiplied(_apply("GELU", x, grid, approximate=approximate), match.factor)


def _multiplied(view: View, factor: float) -> View:
    """Multiply an operator's result without rounding twice.

    The operator writes on the product's scale divided by `factor`, so the MUL changes no integer.
    """
    if factor == 1:
        return view
    grid = view.tensor.grid
    finer = grid and replace(grid, scale=grid.scale / np.float32(factor))
    view = replace(view, tensor=replace(view.tensor, grid=finer))
    return _affine(view, np.array(factor), np.array(0), grid)


def clamp(source: Source, node: ir.Node) -> View:
    if (bounds := roles.clamp_bounds(node)) is None:
        raise UnwritableError("whose limits are not constant")
    view = source.input(node)
    x = view.tensor
    can_fuse = x.operator in FUSING and "fusedActivationFunction" not in x.options
    if can_fuse and bounds in CLAMPS and edit.only_consumer(edit.operand(node)):
        options = x.options | {"fusedActivationFunction": CLAMPS[bounds][1]}
        return replace(view, tensor=replace(x, options=options))
    return replace(view, tensor=_clamped(x, *bounds))


def _clamped(x: Tensor, low: float, high: float) -> Tensor:
    """Add operators only where the ends of the grid don't clamp already."""
    if x.grid and x.grid.clamps_to(low, high):
        return x
    if (low, high) in CLAMPS:
        return tensors.move(CLAMPS[low, high][0], [x], x.shape)
    for operator, bounds in (("MAXIMUM", (low, math.inf)), ("MINIMUM", (-math.inf, high))):
        limit = min(bounds, key=abs)
        if math.isfinite(limit) and not (x.grid and x.grid.clamps_to(*bounds)):
            x = tensors.move(operator, [x, tensors.constant([limit], x.grid)], x.shape)
    return x


def aligned(source: Source, node: ir.Node) -> tuple[list[Tensor], Shape]:
    """Return all inputs in one order: that of the largest activation, which then need not move."""
    rank = len(source.shape(node.outputs[0]))
    views = [source.input(node, index).with_rank(rank) for index in range(len(node.inputs))]
    order = max(views, key=lambda view: (view.tensor.values is None, math.prod(view.shape))).order
    return [view.stored(order) for view in views], order


def binary(source: Source, node: ir.Node) -> View:
    if node.op_type == "Mul" and kernels.affine_terms(node):
        return affine(source, node)
    if layer := layer_upstream(node.outputs[0]):
        return source.views[layer.node.outputs[0]]  # The layer has added its bias already.
    if node.op_type == "Sum" and len(node.inputs) != 2:  # A partial sum would have no scale.
        raise UnwritableError(f"of {len(node.inputs)} inputs")
    (y, *others), order = aligned(source, node)
    grid = source.grid(node)
    if node.op_type in ("Max", "Min"):
        y, *others = (tensors.requantize(x, grid) for x in (y, *others))
    for x in others:
        shape = np.broadcast_shapes(y.shape, x.shape)
        y = tensors.compute(BINARY[node.op_type], [y, x], shape, grid)
    return source.result(node, y, order)


def broadcast(view: View, shape: Shape) -> View:
    """Repeat a tensor by adding zeros of the larger shape, which every NPU can do."""
    view = view.with_rank(len(shape))
    if view.shape == shape:
        return view
    x, grown = view.stored(view.order), np.where(np.equal(view.shape, shape), 1, shape)
    zeros = tensors.constant(np.zeros(grown).transpose(view.order), x.grid)
    return View(tensors.move("ADD", [x, zeros], pick(shape, view.order)), shape, view.order)


def affine(source: Source, node: ir.Node) -> View:
    """Write a node that computes factors x input + offsets."""
    if (terms := kernels.affine_terms(node, source.array)) is None:
        raise UnwritableError("whose other inputs are not constant")
    x, factors, offsets = terms
    if node.op_type == "HardSigmoid" and (scaling := x.producer()) and kernels.feeds_gate(scaling):
        x, restoring, _ = kernels.affine_terms(scaling) or terms
        factors = factors * restoring
    view = broadcast(source.views[x], source.shape(node.outputs[0]))
    if node.op_type == "BatchNormalization":
        shape = (-1, *[1] * (len(view.shape) - 2))
        factors, offsets = factors.reshape(shape), offsets.reshape(shape)
    y = _affine(view, factors, offsets, source.grid(node))
    return replace(y, tensor=_clamped(y.tensor, 0, 1)) if node.op_type == "HardSigmoid" else y


def _affine(view: View, factors: np.ndarray, offsets: np.ndarray, grid: Grid) -> View:
    """Use a 1x1 depthwise Conv. It has a scale for each factor, where MUL would round them."""
    if factors.size == 1 and not offsets.any():
        factor = tensors.constant(factors.ravel(), grid and INT8.fit(factors.min(), factors.max()))
        y = tensors.compute("MUL", [view.tensor, factor], view.tensor.shape, grid)
        return replace(view, tensor=y)
    terms = np.stack(np.broadcast_arrays(factors, offsets), -1)
    terms = terms.reshape((1,) * (len(view.shape) + 1 - terms.ndim) + terms.shape)
    axes = kernels.varying_axes(terms[..., 0]) + kernels.varying_axes(terms[..., 1])
    axes = [axis for axis in view.order if axis in axes] or list(view.order[-1:])
    order, channels = view.ending_in(*axes), pick(view.shape, axes)
    terms = terms.transpose(*order, -1)[(0,) * (len(order) - len(axes))]
    factors, offsets = np.broadcast_to(terms, (*channels, 2)).reshape(-1, 2).T
    x = view.stored(order)
    x = as_picture(tensors.reshape(x, (*x.shape[: len(order) - len(axes)], len(factors))))
    weights = None
    if x.grid:
        min_scale = np.abs(offsets) / x.grid.scale / kernels.MAX_BIAS
        weights = Scheme("int8", True, 127).fit(factors, factors, min_scale)
        weights = replace(weights, zero_point=np.array(0, np.int8))
    inputs = operands(x, factors.reshape(-1, 1, 1, 1), weights, offsets, is_depthwise=True)
    y = tensors.compute("DEPTHWISE_CONV_2D", inputs, x.shape, grid, depthMultiplier=1, **PLAIN)
    return View(y, view.shape, order)


def softmax(source: Source, node: ir.Node) -> View:
    view, grid = source.input(node), source.grid(node)
    order = view.ending_in(edit.attribute(node, "axis", -1))
    view = View(view.stored(order), view.shape, order)
    if node.op_type == "LogSoftmax":
        return _apply("LOG_SOFTMAX", view, grid)
    return _apply("SOFTMAX", view, grid, beta=1.0)


def reduction(source: Source, node: ir.Node) -> View:
    view, axes = source.input(node), source.setting(node, 1, "axes")
    rank = len(view.shape)
    if axes is None or not axes.size:
        if edit.attribute(node, "noop_with_empty_axes"):
            raise UnwritableError("over no axis")
        axes = np.arange(2 if node.op_type.startswith("Global") else 0, rank)
    kept = tuple(1 if axis in axes % rank else size for axis, size in enumerate(view.shape))
    positions = tensors.integers(sorted(map(view.order.index, axes % rank)))
    inputs, shape = [view.stored(view.order), positions], pick(kept, view.order)
    y = tensors.compute(REDUCTIONS[node.op_type], inputs, shape, source.grid(node), keepDims=True)
    count = math.prod(view.shape) / math.prod(kept) if node.op_type == "ReduceSum" else 1
    return _multiplied(View(y, kept, view.order), count).reshaped(source.shape(node.outputs[0]))


def arg_max(source: Source, node: ir.Node) -> View:
    if edit.attribute(node, "select_last_index"):
        raise UnwritableError("with select_last_index")
    view = source.input(node)
    order = view.ending_in(edit.attribute(node, "axis", 0))
    inputs = [x := view.stored(order), tensors.integers(len(order) - 1)]
    # 4 is the schema's code for int64, the type of ONNX's indices.
    y = replace(tensors.compute("ARG_MAX", inputs, x.shape[:-1], None, outputType=4), dtype="int64")
    kept = tuple(1 if axis == order[-1] else size for axis, size in enumerate(view.shape))
    return View(y, kept, order).reshaped(source.shape(node.outputs[0]))
