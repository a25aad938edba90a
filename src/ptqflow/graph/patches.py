"""Read a layer's input and output as the rows of a matrix product (im2col, for a Conv).

A position is the index of one such row: one pixel of one image for a Conv, or one token for a
MatMul.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ptqflow.graph import edit
from ptqflow.graph.layer import Layer


def count_positions(layer: Layer, output: np.ndarray) -> int:
    return output.size // layer.channels


def count_input_positions(layer: Layer, shape: tuple[int, ...]) -> int:
    if not layer.is_conv:
        return math.prod(shape) // layer.fan_in
    return shape[0] * int(_windows(layer, shape).counts.clip(0).prod())


def output_rows(layer: Layer, output: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the output at these positions, as (positions, channels)."""
    if not layer.is_conv:
        return output.reshape(-1, layer.channels).take(positions, 0)
    planes = output.reshape(len(output), layer.channels, math.prod(output.shape[2:]))
    sample, pixel = np.divmod(positions, max(planes.shape[2], 1))
    return planes[sample, :, pixel]


class RowReader:
    """Reads input rows as (groups, positions, inputs), with `padding` outside the image."""

    def __init__(self, layer: Layer, padding: float) -> None:
        self._layer, self._padding = layer, padding
        self._taps = functools.lru_cache(1)(self._find_taps)

    def __call__(self, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
        layer = self._layer
        if not layer.is_conv:
            return x.reshape(-1, layer.fan_in).take(positions, 0)[None]
        by_axis = self._taps(x.shape[2:])
        sample, *pixel = np.unravel_index(positions, (len(x), *map(len, by_axis)))
        flat = sum(offsets[at] for offsets, at in zip(by_axis, pixel, strict=True))
        rows = x.reshape(*x.shape[:2], -1)[sample[:, None], :, np.maximum(flat, 0)]
        rows[flat < 0] = self._padding
        rows = rows.reshape(*rows.shape[:2], -1, layer.shape[1]).transpose(2, 0, 1, 3)
        return rows.reshape(len(rows), len(positions), layer.fan_in)

    def _find_taps(self, sizes: tuple[int, ...]) -> list[np.ndarray]:
        """Return, for each spatial axis, the flat input offsets as (windows, taps).

        A tap is one element of the kernel. The caller adds up one offset per axis to index the
        flattened image. A tap in the padding gets an offset that makes the sum negative.
        """
        strides, dilations, before, counts = _windows(self._layer, (1, 1, *sizes))
        taps, by_axis = np.indices(self._layer.shape[2:]).reshape(len(sizes), -1), []
        for axis, size in enumerate(sizes):
            starts = np.arange(counts[axis])[:, None] * strides[axis] - before[axis]
            at = starts + taps[axis] * dilations[axis]
            offsets = at * math.prod(sizes[axis + 1 :])
            by_axis.append(np.where((at >= 0) & (at < size), offsets, -math.prod(sizes)))
        return by_axis


class _Windows(NamedTuple):
    """The geometry of a Conv's sliding window, with one number for each spatial axis."""

    strides: np.ndarray
    dilations: np.ndarray
    padding_before: np.ndarray
    counts: np.ndarray


def _windows(layer: Layer, shape: tuple[int, ...]) -> _Windows:
    kernel, sizes = np.array(layer.shape[2:]), np.array(shape[2:])
    strides = np.array(edit.attribute(layer.node, "strides", [1] * len(kernel)))
    dilations = np.array(edit.attribute(layer.node, "dilations", [1] * len(kernel)))
    extent = (kernel - 1) * dilations + 1
    mode = edit.attribute(layer.node, "auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + extent - sizes, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    else:
        pads = np.reshape(edit.attribute(layer.node, "pads", [0] * 2 * len(sizes)), (2, -1))
        before, total = pads[0], pads.sum(0)
    return _Windows(strides, dilations, before, (sizes + total - extent) // strides + 1)
