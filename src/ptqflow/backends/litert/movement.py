"""Write the operators that move, select or interpolate values, and so keep their grid."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir

from ptqflow.backends.litert import tensors
from ptqflow.backends.litert.elementwise import aligned, broadcast
from ptqflow.backends.litert.source import Source, UnwritableError
from ptqflow.backends.litert.views import View, channels_last, pick
from ptqflow.graph import edit
from ptqflow.graph.extract import single_node_model
from ptqflow.runtime.session import Session

NHWC = channels_last(4)
# Two ways to resize count as the same if they sample within this fraction of a pixel.
SAME_POSITION = 1e-3


def reshape(source: Source, node: ir.Node) -> View:
    return source.input(node).reshaped(source.shape(node.outputs[0]))


def transpose(source: Source, node: ir.Node) -> View:
    view = source.input(node)
    return view.transposed(edit.attribute(node, "perm", range(len(view.shape))[::-1]))


def cast(source: Source, node: ir.Node) -> View:
    """A uint8 input is on a grid already, so its Cast to float changes nothing."""
    if node not in source.on_pixels:
        raise UnwritableError("other than of a uint8 input to float32")
    return source.input(node)


def repeat(source: Source, node: ir.Node) -> View:
    """Write an Expand or a Tile. An axis of size 1 is broadcast, and any other joined to itself."""
    shape = source.shape(node.outputs[0])
    view = source.input(node).with_rank(len(shape))
    x, joined = view.stored(view.order), np.where(np.equal(view.shape, 1), 1, shape)
    for position, axis in enumerate(view.order):
        x = tensors.concatenate([x] * (joined[axis] // view.shape[axis]), position)
    return broadcast(View(x, tuple(joined.tolist()), view.order), shape)


def concat(source: Source, node: ir.Node) -> View:
    parts, order = aligned(source, node)
    parts = [tensors.requantize(part, source.grid(node)) for part in parts]
    axis = order.index(edit.attribute(node, "axis") % len(order))
    return source.result(node, tensors.concatenate(parts, axis), order)


def _take(view: View, axis: int, indices: np.ndarray) -> View:
    axis, shape = axis % len(view.shape), list(view.shape)
    shape[axis] = indices.size
    x, positions = view.stored(view.order), indices.ravel() % view.shape[axis]
    return View(tensors.take(x, view.order.index(axis), positions), tuple(shape), view.order)


def split(source: Source, node: ir.Node) -> list[View]:
    axis = edit.attribute(node, "axis", 0)
    ends = np.cumsum([0, *(source.shape(value)[axis] for value in node.outputs)])
    return [_take(source.input(node), axis, np.arange(*part)) for part in pairwise(ends)]


def slices(source: Source, node: ir.Node) -> View:
    view = source.input(node)
    starts, ends, axes, steps = (source.setting(node, index) for index in range(1, 5))
    assert starts is not None and ends is not None
    for n, axis in enumerate(range(len(starts)) if axes is None else axes):
        part = slice(starts[n], ends[n], 1 if steps is None else steps[n])
        view = _take(view, axis, np.arange(view.shape[axis])[part])
    return view


def gather(source: Source, node: ir.Node) -> View:
    indices, axis = np.asarray(source.setting(node, 1)), edit.attribute(node, "axis", 0)
    return _take(source.input(node), axis, indices).reshaped(source.shape(node.outputs[0]))


def pad(source: Source, node: ir.Node) -> View:
    view, mode = source.input(node), edit.attribute(node, "mode", "constant")
    pads, fill, axes = (source.setting(node, index) for index in (1, 2, 3))
    amounts = np.zeros((len(view.shape), 2), int)
    amounts[slice(None) if axes is None else axes] = np.asarray(pads).reshape(2, -1).T
    if amounts.min() < 0 and mode != "constant":
        raise UnwritableError(f"with negative pads in mode {mode}")
    if mode not in ("constant", "reflect"):
        for axis, size in enumerate(view.shape):
            view = _take(view, axis, np.pad(np.arange(size), amounts[axis], mode))
        return view
    x, amounts = view.stored(view.order), amounts[list(view.order)]
    if mode == "reflect":
        y = tensors.move("MIRROR_PAD", [x, tensors.integers(amounts)], x.shape + amounts.sum(1))
    else:
        x = tensors.requantize(x, source.grid(node))
        y = tensors.pad(x, amounts, 0.0 if fill is None else fill.item())
    return source.result(node, y, view.order)


def depth_to_space(source: Source, node: ir.Node) -> View:
    """Join slices of the channels as rows. Ethos-U55 and U65 can't run DEPTH_TO_SPACE."""
    view, side = source.input(node), edit.attribute(node, "blocksize")
    batch, channels, height, width = view.shape
    if edit.attribute(node, "mode", "DCR") == "CRD":
        blocks = view.reshaped((batch, channels // side**2, side**2, height, width))
        view = blocks.transposed((0, 2, 1, 3, 4)).reshaped(view.shape)
    x, parts = view.stored(NHWC), np.arange(channels).reshape(side, -1)
    row = (batch * height, 1, width * side, channels // side**2)
    rows = [tensors.reshape(tensors.take(x, 3, part), row) for part in parts]
    return source.result(node, tensors.concatenate(rows, 1), NHWC)


def space_to_depth(source: Source, node: ir.Node) -> View:
    """Join every nth row as channels. Ethos-U55 and U65 can't run SPACE_TO_DEPTH either."""
    view, side = source.input(node), edit.attribute(node, "blocksize")
    if edit.attribute(node, "mode", "DCR") != "DCR":
        raise UnwritableError("in mode CRD")
    batch, channels, height, width = view.shape
    x = tensors.reshape(view.stored(NHWC), (batch, height, width // side, side * channels))
    rows = [tensors.take(x, 1, np.arange(first, height, side)) for first in range(side)]
    return source.result(node, tensors.concatenate(rows, 3), NHWC)


def resize(source: Source, node: ir.Node) -> View:
    """Find where ONNX samples the input, and take the mode of LiteRT that samples there too."""
    view, shape = source.input(node), source.shape(node.outputs[0])
    mode, axes = edit.attribute(node, "mode", "nearest"), range(len(shape))
    coordinates = edit.attribute(node, "coordinate_transformation_mode", "half_pixel")
    if mode == "cubic" or edit.attribute(node, "antialias") or coordinates == "tf_crop_and_resize":
        raise UnwritableError("that is cubic, antialiased or cropping")
    wanted = {axis: _sampled(source, node, axis) for axis in axes}
    changed = [axis for axis in axes if not np.array_equal(wanted[axis], range(view.shape[axis]))]
    # A picture keeps its batch and its channels, whether it is NCHW or NHWC in ONNX.
    orders = (order for order in (NHWC, (0, 1, 2, 3)) if {*changed} <= {*order[1:3]})
    order = next(orders, ()) if len(shape) == 4 else (0, 2, 1) if changed == [2] else ()
    for corners, centres in ((False, False), (False, True), (True, False)) if order else ():
        terms = (mode == "nearest", corners, centres)
        errors = (_positions(view.shape[a], shape[a], *terms) - wanted[a] for a in order[1:-1])
        if all(np.abs(error).max() < SAME_POSITION for error in errors):
            before, after = (
                (s[0], *(1, *s[1:])[-3:]) for s in (pick(view.shape, order), pick(shape, order))
            )
            inputs = [tensors.reshape(view.stored(order), before), tensors.integers(after[1:3])]
            operator = "RESIZE_NEAREST_NEIGHBOR" if mode == "nearest" else "RESIZE_BILINEAR"
            y = tensors.move(
                operator, inputs, after, alignCorners=corners, halfPixelCenters=centres
            )
            return View(y, shape, order)
    if mode != "nearest":
        raise UnwritableError(f"that is linear, with these sizes and {coordinates}")
    for axis in changed:
        view = _take(view, axis, wanted[axis].astype(int))
    return view


def _sampled(source: Source, node: ir.Node, axis: int) -> np.ndarray:
    """Resize a ramp along one axis. Each result is then the position at which it was sampled."""
    x = edit.operand(node)
    feed = {edit.name(value): source.array(value) for value in edit.activations(node)}
    if any(array is None for name, array in feed.items() if name != x.name):
        raise UnwritableError("whose sizes are not constant")
    ramp = np.indices(source.shape(x), np.float32, sparse=True)[axis]
    arrays = {name: np.asarray(array) for name, array in feed.items()}
    arrays[edit.name(x)] = ramp + np.zeros(source.shape(x), np.float32)
    (y,) = Session(single_node_model(source.model, node, arrays)).run(arrays).values()
    return np.asarray(np.moveaxis(y, axis, -1)[(0,) * (y.ndim - 1)]).round(4)


def _positions(size: int, count: int, is_nearest: bool, corners: bool, centres: bool) -> np.ndarray:
    """Where LiteRT samples `count` results from `size` pixels. It computes this in float32."""
    step = np.float32((size - 1) / (count - 1) if corners and count > 1 else size / count)
    positions = (np.arange(count, dtype=np.float32) + np.float32(centres / 2)) * step
    positions = np.floor(positions + corners / 2) if is_nearest else positions - centres / 2
    return np.asarray(positions.clip(0, size - 1))
