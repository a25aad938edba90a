"""Write the operators that have weights or windows: Convs, matrix products and pools."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.backends.litert import tensors
from ptqflow.backends.litert.source import INT8, Source, UnwritableError
from ptqflow.backends.litert.tensors import Grid, Shape, Tensor
from ptqflow.backends.litert.views import View, channels_last
from ptqflow.core.quant_params import QuantParams
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer

# LiteRT's two paddings. SAME gives ceil(size / stride) results, and pads the odd pixel at the end.
SAME, VALID = 0, 1
# Ethos-U pads no window with a longer stride, and Vela 5.2 crashes on a PAD before one. Such a
# window gets its padding from a CONCATENATION.
MAX_PADDED_STRIDE = 3
Options = dict[str, Any]
# The options of a Conv with no padding and no stride.
PLAIN: Options = {"padding": VALID, "strideH": 1, "strideW": 1}


class Window:
    """A Conv's or pool's geometry along height and width. A 1-D signal gets a height of 1."""

    def __init__(self, source: Source, node: ir.Node, kernel: Shape) -> None:
        view, result = source.input(node), source.shape(node.outputs[0])
        if (rank := len(kernel)) > 2:
            raise UnwritableError(f"in {rank} dimensions")

        def pair(numbers: Any, default: int = 1) -> np.ndarray:
            return np.array([default, default, *numbers][-2:])

        self.order, self.kernel = channels_last(rank + 2), pair(kernel)
        self.size, self.count = pair(view.shape[2:]), pair(result[2:])
        self.strides = pair(edit.attribute(node, "strides", ()))
        self.dilations = pair(edit.attribute(node, "dilations", ()))
        self.shape = (result[0], *self.count, result[1])
        self.input = tensors.reshape(
            view.stored(self.order), (result[0], *self.size, view.shape[1])
        )

        span, pads = (self.kernel - 1) * self.dilations + 1, edit.attribute(node, "pads", ())
        # The padding that the windows reach into, on both sides together.
        self.total = (self.count - 1) * self.strides + span - self.size
        if node.op_type == "ConvTranspose":
            extra = pair(edit.attribute(node, "output_padding", ()), 0)
            self.total = (self.size - 1) * self.strides + span + extra - self.count
        self.before, self.after = pair(pads[:rank], 0), pair(pads[rank:], 0)
        auto = edit.attribute(node, "auto_pad", "NOTSET")
        if auto.startswith("SAME") or "output_shape" in node.attributes:
            total = self.total.clip(0)
            self.before = total // 2 if auto == "SAME_UPPER" else total - total // 2
            self.after = total - self.before

    @property
    def is_same(self) -> bool:
        is_centred = (self.before == self.total.clip(0) // 2).all()
        return bool(is_centred and (self.count == -(-self.size // self.strides)).all())

    def options(self, padding: int) -> Options:
        return {"padding": padding, "strideH": self.strides[0], "strideW": self.strides[1]}

    def padded(self, fill: float) -> tuple[Tensor, Options]:
        """Return the input and the options. Where SAME pads otherwise, an operator does it."""
        x, after = self.input, (self.total - self.before).clip(0)
        if self.strides.max() > MAX_PADDED_STRIDE:
            for axis, widths in enumerate(zip(self.before, after, strict=True), 1):
                shapes = ((*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths)
                first, last = (tensors.constant(np.full(shape, fill), x.grid) for shape in shapes)
                x = tensors.concatenate([t for t in (first, x, last) if t.shape[axis]], axis)
            return x, self.options(VALID)
        if self.is_same and self.total.max() > 0:
            return x, self.options(SAME)
        return _pad_pixels(x, self.before, after, fill), self.options(VALID)


def _pad_pixels(x: Tensor, before: np.ndarray, after: np.ndarray, fill: float = 0.0) -> Tensor:
    return tensors.pad(x, np.array([(0, 0), *zip(before, after, strict=True), (0, 0)]), fill)


def as_picture(x: Tensor) -> Tensor:
    """Give a tensor four axes, the last of which stays as it is."""
    *outer, width, channels = (1, 1, *x.shape)
    return x if len(x.shape) == 4 else tensors.reshape(x, (1, math.prod(outer), width, channels))


def operands(
    x: Tensor, weights: np.ndarray, grid: Grid, bias: np.ndarray | None, is_depthwise: bool = False
) -> list[Tensor]:
    """Return a Conv's input, weights and bias. `weights` is (outputs, height, width, inputs)."""
    bias = np.zeros(len(weights)) if bias is None else bias
    offsets = tensors.constant(bias, None)
    if grid and x.grid:
        scale = np.resize(grid.scale, len(weights))  # A ConvTranspose's groups share their scales.
        grid = replace(grid, scale=scale.reshape(-1, 1, 1, 1))
        # The bias is added to the int32 sums, so it has their scale.
        sums = QuantParams(INT8, x.grid.scale * scale, grid.zero_point)
        offsets = replace(tensors.integers(np.rint(np.float64(bias) / sums.scale)), grid=sums)
    if is_depthwise:
        weights, grid = weights.swapaxes(0, 3), grid and replace(grid, scale=grid.scale.T)
    return [x, tensors.constant(weights, grid), offsets]


def _layer(node: ir.Node) -> tuple[Layer, np.ndarray]:
    if (layer := Layer.of(node)) is None:
        raise UnwritableError("whose weights are not a constant matrix")
    return layer, np.asarray(edit.constant(layer.weight))


def conv(source: Source, node: ir.Node) -> View:
    layer, weights = _layer(node)
    window = Window(source, node, layer.shape[2:])
    weights = np.moveaxis(weights, 1, -1).reshape(layer.channels, *window.kernel, -1)
    return _convolve(source, layer, window, weights, *window.padded(0.0))


def _convolve(
    source: Source, layer: Layer, window: Window, weights: np.ndarray, x: Tensor, options: Options
) -> View:
    node, channels = layer.node, x.shape[3]
    dilations = {"dilationHFactor": window.dilations[0], "dilationWFactor": window.dilations[1]}
    options = options | dilations
    if is_depthwise := channels > 1 and weights.shape[3] == 1:
        options["depthMultiplier"] = len(weights) // channels
    inputs = operands(x, weights, source.grids.get(layer.weight), layer.bias(), is_depthwise)
    operator = "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D"
    y = tensors.compute(operator, inputs, window.shape, source.grid(node), **options)
    return source.result(node, y, window.order)


def conv_transpose(source: Source, node: ir.Node) -> View:
    layer, weights = _layer(node)
    window = Window(source, node, layer.shape[2:])
    groups = edit.attribute(node, "group", 1)
    weights = np.moveaxis(weights.reshape(groups, -1, layer.channels, *window.kernel), 1, -1)
    weights = np.concatenate(weights)
    if groups > 1 or window.dilations.max() > 1:
        # TRANSPOSE_CONV has neither. A Conv with the mirrored kernel gives the same result.
        return _convolve(source, layer, window, weights[:, ::-1, ::-1], _spread(window), PLAIN)
    padding, start, size = SAME, np.zeros(2, int), window.size * window.strides
    overlap = window.kernel - window.strides
    if (window.count != size).any() or (window.before != overlap // 2).any():
        # Compute the uncropped result, with zeros added to a kernel that is too short for it.
        padding, start = VALID, window.before
        size, reached = np.maximum(size + overlap.clip(0), start + window.count), size + overlap
        weights = np.pad(weights, [(0, 0), *((0, n) for n in size - reached), (0, 0)])
    x, kernel, bias = operands(window.input, weights, source.grids.get(layer.weight), layer.bias())
    shape = (x.shape[0], *size, layer.channels)
    inputs = [tensors.integers(shape), kernel, x, bias]
    y = tensors.compute(
        "TRANSPOSE_CONV", inputs, shape, source.grid(node), **window.options(padding)
    )
    for axis in (0, 1):
        y = tensors.take(y, axis + 1, range(start[axis], start[axis] + window.count[axis]))
    return source.result(node, y, window.order)


def _spread(window: Window) -> Tensor:
    """Set a ConvTranspose's input pixels a stride apart, with zeros between and around them."""
    x, size = window.input, window.size * window.strides
    for axis, stride in enumerate(window.strides, 1):
        outer, inner = x.shape[: axis + 1], x.shape[axis + 1 :]
        rows = tensors.reshape(x, (1, math.prod(outer), 1, math.prod(inner)))
        rows = _pad_pixels(rows, np.zeros(2, int), np.array([0, stride - 1]))
        x = tensors.reshape(rows, (*outer[:-1], outer[-1] * stride, *inner))
    before = (window.kernel - 1) * window.dilations - window.before
    return _pad_pixels(x, before, window.count + window.before - size)


def dense(source: Source, node: ir.Node) -> View:
    """Write a 1x1 Conv. Older runtimes' FULLY_CONNECTED has no scale for each channel."""
    if node.op_type == "MatMul" and len(edit.activations(node)) == 2:
        return _product(source, node)
    layer, view = _layer(node)[0], source.input(node)
    if not layer.is_plain:
        raise UnwritableError("with transA, with weights on the left, or with a batch of weights")
    matrix, order = layer.matrix()[0], view.ending_in(-1)
    x = view.stored(order)
    if (flatten := layer.input.producer()) and flatten.op_type in ("Flatten", "Reshape"):
        # Read a flattened picture as it is stored, and put the weights in that order.
        picture = source.input(flatten)
        if len(view.shape) == 2 and picture.shape[0] == view.shape[0]:
            stored = picture.ending_in(*(axis for axis in picture.order if axis))
            matrix = matrix.reshape(-1, *picture.shape[1:]).transpose(stored)
            x, order = tensors.reshape(picture.stored(stored), view.shape), (0, 1)
    x, weights = as_picture(x), matrix.reshape(layer.channels, 1, 1, -1)
    inputs = operands(x, weights, source.grids.get(layer.weight), layer.bias())
    shape = (*x.shape[:3], layer.channels)
    y = tensors.compute("CONV_2D", inputs, shape, source.grid(node), **PLAIN)
    return source.result(node, y, order)


def _product(source: Source, node: ir.Node) -> View:
    views, shape = [source.input(node, index) for index in (0, 1)], source.shape(node.outputs[0])
    if min(len(view.shape) for view in views) < 2:
        raise UnwritableError("of a vector")
    order = tuple(range(len(shape)))
    inputs = [view.with_rank(len(shape)).stored(order) for view in views]
    return View(tensors.compute("BATCH_MATMUL", inputs, shape, source.grid(node)), shape, order)


def pool(source: Source, node: ir.Node) -> View:
    window = Window(source, node, edit.attribute(node, "kernel_shape"))
    if window.dilations.max() > 1 or len(node.outputs) > 1:
        raise UnwritableError("with dilations or indices")
    kernel = {"filterHeight": window.kernel[0], "filterWidth": window.kernel[1]}
    if node.op_type == "MaxPool":
        x, options = window.padded(-math.inf)
        y = tensors.move("MAX_POOL_2D", [x], window.shape, **options, **kernel)
        return source.result(node, y, window.order)
    # LiteRT leaves its own padding out of a mean. So padding that counts is added beforehand.
    if edit.attribute(node, "count_include_pad"):
        after = np.minimum(window.after, (window.total - window.before).clip(0))
        window.input = _pad_pixels(window.input, window.before, after)
        added = window.before + after
        window.size, window.total = window.size + added, window.total - added
        window.before = np.zeros(2, int)
    overhang = window.total - window.before
    is_inside = window.before.max() == 0 and overhang.max() <= 0
    if is_inside or window.is_same:
        options = window.options(VALID if is_inside else SAME)
        y = tensors.move("AVERAGE_POOL_2D", [window.input], window.shape, **options, **kernel)
        return source.result(node, y, window.order)
    # Otherwise pool around every pixel, and keep the windows that ONNX has.
    start = (window.kernel - 1) // 2 - window.before
    if start.min() < 0 or (overhang > window.kernel // 2).any():
        raise UnwritableError("with a window that lies mostly outside the input")
    options = PLAIN | {"padding": SAME}
    y = tensors.move("AVERAGE_POOL_2D", [window.input], window.input.shape, **options, **kernel)
    for axis in (0, 1):
        y = tensors.take(
            y, axis + 1, start[axis] + window.strides[axis] * np.arange(window.count[axis])
        )
    return source.result(node, y, window.order)
