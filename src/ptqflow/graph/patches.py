"""The rows that a plain layer's matrix multiplies, and the rows that it gives.

Positions count the layer's outputs over the batch and all other axes but the channels.
"""

import numpy as np

from ptqflow.graph import edit
from ptqflow.graph.layer import Layer


def count_positions(layer: Layer, output: np.ndarray) -> int:
    return output.size // layer.channels


def output_rows(layer: Layer, output: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """(positions, channels)"""
    if not layer.is_conv:
        return output.reshape(-1, layer.channels).take(positions, 0)
    planes = output.reshape(len(output), layer.channels, -1)
    sample, place = np.divmod(positions, planes.shape[2])
    return planes[sample, :, place]


def input_rows(layer: Layer, x: np.ndarray, positions: np.ndarray, padding: float) -> np.ndarray:
    """(groups, positions, inputs), with `padding` standing for what lies outside the image."""
    if not layer.is_conv:
        return x.reshape(-1, layer.fan_in).take(positions, 0)[None]
    kernel, sizes = np.array(layer.shape[2:]), np.array(x.shape[2:])
    strides = np.array(edit.attribute(layer.node, "strides", [1] * len(kernel)))
    dilations = np.array(edit.attribute(layer.node, "dilations", [1] * len(kernel)))
    extent = (kernel - 1) * dilations + 1
    before, after = _pads(layer, sizes, extent, strides)
    sample, *place = np.unravel_index(
        positions, (len(x), *((sizes + before + after - extent) // strides + 1))
    )
    taps = np.indices(tuple(kernel)).reshape(len(kernel), -1)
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
