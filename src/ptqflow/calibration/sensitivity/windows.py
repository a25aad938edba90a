"""The sliding windows of convolutions and pools, one kernel position (tap) at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit


class Windows:
    """The windows over a Conv's or a pool's input, or over a ConvTranspose's output.

    `shape` is the shape of that tensor. `counts` has the number of windows along each spatial axis.
    """

    def __init__(
        self, node: ir.Node, kernel: Sequence[int], shape: Sequence[int], counts: Sequence[int]
    ) -> None:
        ones = [1] * len(kernel)
        self._kernel, self._counts, sizes = tuple(kernel), np.array(counts), np.array(shape[2:])
        self._strides = np.array(edit.attribute(node, "strides", ones))
        self._dilations = np.array(edit.attribute(node, "dilations", ones))
        covered = (self._counts - 1) * self._strides + (np.array(kernel) - 1) * self._dilations + 1
        before = np.array(edit.attribute(node, "pads", [0] * len(ones))[: len(ones)])
        mode = edit.attribute(node, "auto_pad", "NOTSET")
        if mode.startswith("SAME") or "output_shape" in node.attributes:
            total = np.maximum(covered - sizes, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        self._padded_sizes = np.maximum(covered, before + sizes)
        # The index that takes the original tensor out of a padded one.
        self.inside: Any = (..., *(slice(b, b + n) for b, n in zip(before, sizes, strict=True)))

    def blank(self, leading: Sequence[int], fill: float = 0) -> np.ndarray:
        """An array of the padded size, with `leading` as its batch and channel axes."""
        return np.full((*leading, *self._padded_sizes), fill, np.float32)

    def padded(self, tensor: np.ndarray, fill: float = 0) -> np.ndarray:
        whole = self.blank(tensor.shape[: -len(self._kernel)], fill)
        whole[self.inside] = tensor
        return whole

    def taps(self, padded: np.ndarray) -> Iterator[np.ndarray]:
        """Yield a view of `padded` per kernel position, with one element from each window."""
        for tap in np.ndindex(self._kernel):
            starts = np.array(tap) * self._dilations
            stops = starts + (self._counts - 1) * self._strides + 1
            view: Any = (..., *map(slice, starts, stops, self._strides))
            yield padded[view]
