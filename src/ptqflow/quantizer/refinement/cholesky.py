"""A blocked Cholesky factorization and its triangular solves, on several threads.

Multithreaded LAPACK's results depend on the number of threads. Here the blocks are the same on
every machine and each runs on one thread, so the results are reproducible.
"""

import numpy as np
import scipy

from ptqflow.utils.parallel import in_strips, matmul

# The width of a block. Wider blocks multiply faster, but give the threads fewer pieces to share.
BLOCK = 256


class Cholesky:
    """Factors H as L L^T, after sorting its rows and columns by `order`. Axis 0 is the group."""

    def __init__(self, H: np.ndarray, order: np.ndarray) -> None:
        size = H.shape[1]
        self._blocks = [slice(start, min(start + BLOCK, size)) for start in range(0, size, BLOCK)]
        # The inverses of L's diagonal blocks.
        self._inverses: list[np.ndarray] = []
        self.L = L = np.zeros(H.shape, H.dtype)

        def copy_sorted(rows: slice) -> None:
            L[:, rows, : rows.stop] = take(take(H, order[:, rows], 1), order[:, : rows.stop], 2)

        in_strips(copy_sorted, size, BLOCK)
        for block in self._blocks:
            self._eliminate(block)

    def solve(self, B: np.ndarray, transposed: bool) -> np.ndarray:
        """Overwrite B with L^-1 B, or with L^-T B if `transposed`."""
        steps = list(zip(self._blocks, self._inverses, strict=True))

        def substitute(columns: slice) -> None:
            X = B[..., columns]
            for b, inverse in reversed(steps) if transposed else steps:
                if transposed:
                    X[:, b] = inverse.mT @ (X[:, b] - self.L[:, b.stop :, b].mT @ X[:, b.stop :])
                else:
                    X[:, b] = inverse @ (X[:, b] - self.L[:, b, : b.start] @ X[:, : b.start])

        in_strips(substitute, B.shape[2], BLOCK if B.shape[2] > BLOCK else BLOCK // 2)
        return B

    def _eliminate(self, block: slice) -> None:
        """Compute one block of L's columns from the finished columns to its left."""
        left, column = self.L[:, block, : block.start].mT, self.L[:, block.start :]

        def update(rows: slice) -> None:
            column[:, rows, block] -= column[:, rows, : block.start] @ left

        in_strips(update, column.shape[1] if block.start else 0, BLOCK)
        self.L[:, block, block] = diagonal = np.linalg.cholesky(self.L[:, block, block])
        self._inverses.append(inverse := _inverse(diagonal))
        below = self.L[:, block.stop :, block]
        below[...] = matmul(below, inverse.mT)


def take(stack: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    """Select rows (axis 1) or columns (axis 2) of each matrix `stack[g]` by `indices[g]`."""
    if len(stack) == 1:
        return np.asarray(stack.take(indices[0], axis))
    return np.take_along_axis(stack, np.expand_dims(indices, 3 - axis), axis)


def _inverse(L: np.ndarray) -> np.ndarray:
    if len(L) > 1:
        return np.asarray(np.linalg.inv(L))
    return np.asarray(scipy.linalg.lapack.strtri(L[0], lower=True)[0][None])
