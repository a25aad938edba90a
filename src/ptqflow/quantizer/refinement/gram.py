"""The products X^T X and X^T R, for a layer's inputs X and its output error R (the residual).

For a layer with many inputs they are computed in integers, up to three times as fast. The rounding
adds at most a few percent to the diagonal of X^T X, which is less than GPTQ's damping adds anyway.
"""

import cv2
import numpy as np

from ptqflow.runtime.host import integer_matmul
from ptqflow.utils import parallel

# With fewer inputs, quantizing X would take more time than the integer product saves.
MIN_INTEGER_INPUTS = 512
# Values have seven bits, because some CPUs' 8-bit kernels saturate on the full range.
QMAX, ZERO_POINT = 63, 64
# The sum of this many products of two quantized values fits int32.
MAX_POSITIONS = 2**31 // QMAX**2
# X^T X is symmetric, so only one triangle is computed, in strips of this many columns.
STRIP = 128
# A matrix is quantized in pieces of this many elements, which fit the CPU's cache.
CACHED_ELEMENTS = 2**19


class Gram:
    """X is (groups, positions, inputs). A position is one token, or one window of a Conv."""

    def __init__(self, X: np.ndarray) -> None:
        self._X = X
        groups, positions, inputs = X.shape
        is_wide = groups == 1 and inputs >= MIN_INTEGER_INPUTS and positions < MAX_POSITIONS
        self._quantized = _Quantized(X[0]) if is_wide else None

    def matrix(self) -> np.ndarray:
        """Return X^T X, as (groups, inputs, inputs)."""
        if (x := self._quantized) is None:
            return parallel.gram(self._X)
        size = len(x.scale)
        product = np.empty((size, size), np.float32)

        def fill(strip: slice) -> None:
            block = _product(x.qvalues[:, strip.start :].T, x.qvalues[:, strip])
            block *= x.scale[strip.start :, None]
            block *= x.scale[strip]
            product[strip.start :, strip], product[strip, strip.start :] = block, block.T

        parallel.in_strips(fill, size, STRIP)
        return product[None]

    def cross(self, R: np.ndarray, parts: list[slice]) -> list[np.ndarray]:
        """X^T R over each of these slices of the positions."""
        if (x := self._quantized) is None:
            return parallel.each(lambda p: parallel.matmul(self._X[:, p].mT, R[:, p]), parts)
        r = _Quantized(R[0])

        def of_part(part: slice) -> np.ndarray:
            product = _product(x.qvalues[part].T, r.qvalues[part])
            product *= x.scale[:, None]
            product *= r.scale
            return product[None]

        return parallel.each(of_part, parts)


class _Quantized:
    """A matrix with a symmetric scale for each column, stored column by column."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.qvalues = np.empty(matrix.shape, np.uint8, order="F")
        parts = np.array_split(matrix, -(-matrix.size // CACHED_ELEMENTS))
        peaks = parallel.each(lambda part: np.abs(part).max(0, initial=0), parts)
        self.scale = np.maximum(np.max(peaks, 0) / QMAX, np.finfo(np.float32).tiny)

        def quantize(strip: slice) -> None:
            steps = matrix[strip] / self.scale
            steps += ZERO_POINT + 0.5  # The cast below truncates.
            self.qvalues[strip] = cv2.transpose(steps.astype(np.uint8)).T

        parallel.in_strips(quantize, len(matrix), max(64, CACHED_ELEMENTS // matrix.shape[1]))


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    signed = np.subtract(right.view(np.int8), ZERO_POINT, order="C")
    return integer_matmul(np.ascontiguousarray(left), signed, ZERO_POINT).astype(np.float32)
