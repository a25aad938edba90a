"""Keep track of the order in which a tensor's axes are stored, so that few are ever transposed.

ONNX has a picture's channels before its pixels (NCHW), and LiteRT after them (NHWC). A `View` has
ONNX's shape, over a tensor in any order. Most operators work in whatever order they find. Only one
that needs a certain order asks for it, and only then are values moved.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ptqflow.backends.litert.tensors import Shape, Tensor, integers, move, reshape

# NPUs and older runtimes transpose no more axes than this.
MAX_TRANSPOSED_RANK = 4
ACTIVATIONS = ("GELU", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "TANH")


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def pick(items: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(items[axis] for axis in order)


@dataclass(frozen=True, eq=False)
class View:
    # Its own shape may differ from the view's. Only the sequence of its values counts.
    tensor: Tensor
    shape: Shape
    # The axes of `shape`, from the outermost in memory to the innermost.
    order: Shape
    _stored: dict[Shape, Tensor] = field(default_factory=dict, init=False)

    def stored(self, order: Sequence[int]) -> Tensor:
        """Return a tensor with the view's axes in this order."""
        if (order := tuple(order)) not in self._stored:
            permutation = [self.order.index(axis) for axis in order]
            moved = _transpose(self.tensor, pick(self.shape, self.order), permutation)
            self._stored[order] = reshape(moved, pick(self.shape, order))
        return self._stored[order]

    def ending_in(self, *axes: int) -> Shape:
        """Return the order that has these axes innermost, and the others as they are."""
        last = [axis % len(self.shape) for axis in axes]
        return (*(axis for axis in self.order if axis not in last), *last)

    def transposed(self, permutation: Sequence[int]) -> "View":
        order = tuple(map(list(permutation).index, self.order))
        return View(self.tensor, pick(self.shape, permutation), order)

    def with_rank(self, rank: int) -> "View":
        """Add leading axes of size 1, as broadcasting does."""
        added = rank - len(self.shape)
        order = (*range(added), *(axis + added for axis in self.order))
        return View(self.tensor, (1,) * added + self.shape, order) if added else self

    def reshaped(self, shape: Shape) -> "View":
        """Values move only if axes are merged that are not stored one after the other."""
        # Both shapes fall into the same groups of axes, such as H and W on one side and H x W on
        # the other. A group ends where both have had the same number of elements.
        ends = set(_counts(self.shape)) & set(_counts(shape)) - {1}
        groups = [(_group(self.shape, end, ends), _group(shape, end, ends)) for end in sorted(ends)]
        groups.sort(key=lambda group: min(map(self.order.index, group[0])))

        def order(sizes: Shape, side: int) -> Shape:
            units = (axis for axis, size in enumerate(sizes) if size == 1)
            return (*units, *(axis for group in groups for axis in group[side]))

        return View(self.stored(order(self.shape, 0)), shape, order(shape, 1))


def _counts(shape: Shape) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul))


def _group(shape: Shape, end: int, ends: set[int]) -> list[int]:
    start = max((other for other in ends if other < end), default=1)
    return [axis for axis, n in enumerate(_counts(shape)) if start < n <= end and shape[axis] > 1]


def _transpose(x: Tensor, shape: Shape, permutation: list[int]) -> Tensor:
    # Axes of size 1 don't count, and a run of axes that stay together counts as one.
    axes = [axis for axis in range(len(shape)) if shape[axis] > 1]
    runs: list[list[int]] = []
    for axis in filter(axes.__contains__, permutation):
        if not runs or axes.index(axis) != axes.index(runs[-1][-1]) + 1:
            runs.append([])
        runs[-1].append(axis)
    if len(runs) < 2:
        return x
    sizes = [math.prod(pick(shape, run)) for run in sorted(runs)]
    shortest = list(map(sorted(runs).index, runs))
    if conv := _reordered_conv(x, sizes, shortest):
        return conv
    if len(shape) > MAX_TRANSPOSED_RANK:
        shape, permutation = tuple(sizes), shortest
    return move("TRANSPOSE", [reshape(x, shape), integers(permutation)], pick(shape, permutation))


def _reordered_conv(x: Tensor, sizes: list[int], permutation: list[int]) -> Tensor | None:
    """If only the channels of a Conv's result change places, reorder the Conv's weights instead."""
    conv = x.inputs[0] if x.operator == "RESHAPE" else x
    if conv.operator in ACTIVATIONS:
        before = _reordered_conv(conv.inputs[0], sizes, permutation)
        return before and replace(conv, inputs=[reshape(before, conv.shape)])
    if conv.operator != "CONV_2D" or conv.inputs[0].shape[3] != conv.inputs[1].shape[3]:
        return None
    if permutation[0] != 0 or math.prod(sizes[1:]) != conv.shape[3]:
        return None
    rows = np.arange(conv.shape[3]).reshape(1, *sizes[1:]).transpose(permutation).ravel()

    def reordered(weights: Tensor) -> Tensor:
        grid = weights.grid and replace(weights.grid, scale=weights.grid.scale[rows])
        return replace(weights, values=np.asarray(weights.values)[rows], grid=grid)

    return replace(conv, inputs=[conv.inputs[0], *map(reordered, conv.inputs[1:])])
