"""The rows that a plain layer's matrix multiplies, and the rows that it gives.

Positions count the layer's outputs over the batch and all other axes but the channels.
"""

import math
from typing import NamedTuple

import numpy as np

from ptqflow.graph import edit
from ptqflow.graph.layer import Layer


def count_positions(layer: Layer, output: np.ndarray) -> int:
    return output.size // layer.channels


def count_input_positions(layer: Layer, shape: tuple[int, ...]) -> int:
    """The same count, from the shape of the layer's input."""
    if not layer.is_conv:
        return math.prod(shape) // layer.fan_in
    return shape[0] * int(_windows(layer, shape).counts.clip(0).prod())


def output_rows(layer: Layer, output: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """(positions, channels)"""
    if not layer.is_conv:
        return output.reshape(-1, layer.channels).take(positions, 0)
    planes = output.reshape(len(output), layer.channels, math.prod(output.shape[2:]))
    sample, place = np.divmod(positions, max(planes.shape[2], 1))
    return planes[sample, :, place]


def input_rows(layer: Layer, x: np.ndarray, positions: np.ndarray, padding: float) -> np.ndarray:
    """(groups, positions, inputs), with `padding` standing for what lies outside the image."""
    if not layer.is_conv:
        return x.reshape(-1, layer.fan_in).take(positions, 0)[None]
    kernel, sizes = layer.shape[2:], x.shape[2:]
    strides, dilations, before, counts = _windows(layer, x.shape)
    sample, *place = np.unravel_index(positions, (len(x), *counts))
    taps = np.indices(kernel).reshape(len(kernel), -1)
    inside = np.ones((len(positions), taps.shape[1]), bool)
    flat = np.zeros(inside.shape, np.intp)
    for axis, size in enumerate(sizes):
        at = place[axis][:, None] * strides[axis] + taps[axis] * dilations[axis] - before[axis]
        inside &= (at >= 0) & (at < size)
        flat = flat * size + at.clip(0, size - 1)
    rows = x.reshape(*x.shape[:2], -1)[sample[:, None], :, flat]
    rows[~inside] = padding
    rows = rows.reshape(*inside.shape, layer.groups, layer.shape[1]).transpose(2, 0, 1, 3)
    return rows.reshape(layer.groups, len(positions), layer.fan_in)


class _Windows(NamedTuple):
    """Where a Conv's kernel lies, along each spatial axis."""

    strides: np.ndarray
    dilations: np.ndarray
    padding_before: np.ndarray
    counts: np.ndarray


def _windows(layer: Layer, shape: tuple[int, ...]) -> _Windows:
    kernel, sizes = np.array(layer.shape[2:]), np.array(shape[2:])
    strides = np.array(edit.attribute(layer.node, "strides", [1] * len(kernel)))
    dilations = np.array(edit.attribute(layer.node, "dilations", [1] * len(kernel)))
    extent = (kernel - 1) * dilations + 1
    before, after = _pads(layer, sizes, extent, strides)
    return _Windows(strides, dilations, before, (sizes + before + after - extent) // strides + 1)


def _pads(
    layer: Layer, sizes: np.ndarray, extent: np.ndarray, strides: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    mode = edit.attribute(layer.node, "auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + extent - sizes, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return before, total - before
    pads = np.array(edit.attribute(layer.node, "pads", [0] * 2 * len(sizes)))
    return pads[: len(sizes)], pads[len(sizes) :]
