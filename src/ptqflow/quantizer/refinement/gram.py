"""The products of a layer's inputs with each other and with its errors, over all positions.

A wide layer's are taken in integers, which is up to three times as fast. The rounding adds a few
percent at most to each input's energy, less than the damping that such a layer gets anyway.
"""

import functools

import cv2
import numpy as np
import onnx_ir as ir

from ptqflow.runtime.session import Session
from ptqflow.utils import parallel

WIDE = 512
# Seven bits, so that no CPU's kernel saturates.
STEPS, MIDDLE = 63, 64
# The sum of this many products of two codes fits int32.
MAX_ROWS = 2**31 // STEPS**2
# Narrow, since a strip's block on the diagonal is computed whole.
STRIP = 128
# Elements that stay in the cache.
CODED_AT_ONCE = 2**19


class Products:
    """`rows` is (groups, positions, inputs)."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        groups, count, inputs = rows.shape
        is_wide = groups == 1 and inputs >= WIDE and count < MAX_ROWS
        self._coded = _Coded(rows[0]) if is_wide else None

    def with_each_other(self) -> np.ndarray:
        """rows^T rows"""
        if (x := self._coded) is None:
            return parallel.gram(self.rows)
        size = len(x.scale)
        product = np.empty((size, size), np.float32)

        def fill(strip: slice) -> None:
            block = _product(x.qvalues[:, strip.start :].T, x.qvalues[:, strip])
            block *= x.scale[strip.start :, None]
            block *= x.scale[strip]
            product[strip.start :, strip], product[strip, strip.start :] = block, block.T

        parallel.in_strips(fill, size, STRIP)
        return product[None]

    def with_errors(self, errors: np.ndarray, parts: list[slice]) -> list[np.ndarray]:
        """rows^T errors, for each part of the positions."""
        if (x := self._coded) is None:
            left = self.rows.swapaxes(1, 2)
            return parallel.each(lambda p: parallel.matmul(left[..., p], errors[:, p]), parts)
        e = _Coded(errors[0])

        def of_part(part: slice) -> np.ndarray:
            product = _product(x.qvalues[part].T, e.qvalues[part])
            product *= x.scale[:, None]
            product *= e.scale
            return product[None]

        return parallel.each(of_part, parts)


class _Coded:
    """Each column on a symmetric grid of its own. The columns' codes lie together in memory."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.qvalues = np.empty(matrix.shape, np.uint8, order="F")
        parts = np.array_split(matrix, -(-matrix.size // CODED_AT_ONCE))
        peaks = parallel.each(lambda part: np.abs(part).max(0, initial=0), parts)
        self.scale = np.maximum(np.max(peaks, 0) / STEPS, np.finfo(np.float32).tiny)

        def encode(strip: slice) -> None:
            steps = matrix[strip] / self.scale
            steps += MIDDLE + 0.5
            self.qvalues[strip] = cv2.transpose(steps.astype(np.uint8)).T

        parallel.in_strips(encode, len(matrix), max(64, CODED_AT_ONCE // matrix.shape[1]))


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    signed = np.subtract(right.view(np.int8), MIDDLE, order="C")
    feed = {"left": np.ascontiguousarray(left), "right": signed}
    return _multiplier().run(feed)["product"].astype(np.float32)


@functools.cache
def _multiplier() -> Session:
    types = {"left": "UINT8", "right": "INT8", "middle": "UINT8", "product": "INT32"}
    left, right, middle, product = (
        ir.Value(name=name, type=ir.TensorType(ir.DataType[dtype])) for name, dtype in types.items()
    )
    middle.const_value = ir.tensor(np.array(MIDDLE, np.uint8), name="middle")
    node = ir.node("MatMulInteger", [left, right, middle], outputs=[product])
    graph = ir.Graph(
        [left, right],
        [product],
        nodes=[node],
        initializers=[middle],
        opset_imports={"": 13},
        name="product",
    )
    return Session(ir.Model(graph, ir_version=8))
