"""Error-compensated rounding (GPTQ), in the form that needs no inverse (LDLQ).

Inputs are rounded one after another, and each takes up what it can of the error left by those
before it. With H = (U + I) D (U + I)^T and U strictly upper triangular,

    Q[k] = round(W[k] + sum over j < k of U[j, k] (W[j] - Q[j]))

minimizes the output error (W - Q)^T H (W - Q) greedily. Arrays are stacks, one for each group.
"""

import functools
import itertools

import numpy as np

from ptqflow.core.quant_params import QuantParams
from ptqflow.quantizer.refinement.cholesky import Cholesky, take
from ptqflow.quantizer.refinement.gram import Products
from ptqflow.utils import parallel

BLOCK = 128
MEAN_SHARE = 0.3


class Hessian:
    """The damped products of a layer's inputs with each other, factored once for two uses."""

    def __init__(self, rows: np.ndarray, damping: float, mean: np.ndarray) -> None:
        """`mean` is each group's mean energy in the whole layer: `rows` may be a faint part."""
        self.products = Products(rows)
        H = self.products.with_each_other()
        diagonal = np.einsum("gii->gi", H)
        energy = diagonal.copy()
        # Each input is damped by its own energy and a little by the mean, so that inputs which
        # the samples hardly reached keep their weights.
        self.ridge = damping * (energy + MEAN_SHARE * mean) + 1e-12 * mean.max() + 1e-30
        diagonal += self.ridge
        # Rounding starts at the end of this order, with the strongest inputs.
        self.order = np.argsort(energy, axis=1, kind="stable")
        self._factor = Cholesky(H, self.order)

    def whiten(self, B: np.ndarray) -> np.ndarray:
        """L^-1 B, for B of (groups, inputs, outputs)."""
        return self._factor.solve(take(B, self.order, 1), transposed=False)

    def unwhiten(self, Z: np.ndarray) -> np.ndarray:
        """L^-T Z, so that `unwhiten(whiten(B))` solves H X = B. Z is overwritten."""
        return self._unsorted(self._factor.solve(Z, transposed=True))

    def round(self, matrix: np.ndarray, qparams: QuantParams) -> np.ndarray:
        """The codes for a (groups, outputs, inputs) matrix, on a grid with no blocks."""
        W = self._sorted(matrix / qparams.scale + qparams.zero_point)
        # Where the scale changes along a row, errors are carried over as values and not as steps.
        S = self._sorted(qparams.scale) if qparams.scale.shape[2:] > (1,) else None
        E, Q = np.zeros_like(W), np.empty_like(W)
        L = self._factor.L
        pivots = np.einsum("gii->gi", L)[:, :, None].copy()
        (low, high), nearest = qparams.scheme.limits, qparams.scheme.nearest
        blocks = [slice(max(stop - BLOCK, 0), stop) for stop in range(W.shape[1], 0, -BLOCK)]

        def carried_from(done: slice, block: slice) -> np.ndarray:
            return parallel.matmul_by_columns(L[:, done, block].swapaxes(1, 2), E[:, done])

        def round_block(block: slice, carried: np.ndarray) -> None:
            U = np.divide(L[:, block, block].swapaxes(1, 2), pivots[:, block], order="C")
            w, e, q = (array[:, block] for array in (W, E, Q))
            s = None if S is None else S[:, block]
            carried /= pivots[:, block]
            for i in reversed(range(U.shape[1])):
                value = (U[:, i : i + 1, i + 1 :] @ e[:, i + 1 :])[:, 0]
                value += carried[:, i]
                if s is not None:
                    value /= s[:, i]
                value += w[:, i]
                code = np.minimum(np.maximum(nearest(value), low), high, out=q[:, i])
                error = np.subtract(w[:, i], code, out=e[:, i])
                if s is not None:
                    error *= s[:, i]

        # While one thread steps through a block, the others carry the older errors to the next.
        carried = np.zeros_like(W[:, blocks[0]])
        for block, following in itertools.pairwise(blocks):
            _, older = parallel.together(
                functools.partial(round_block, block, carried),
                functools.partial(carried_from, slice(block.stop, None), following),
            )
            carried = older + carried_from(block, following)
        round_block(blocks[-1], carried)
        return self._unsorted(Q.astype(qparams.scheme.storage)).swapaxes(1, 2)

    def _sorted(self, matrix: np.ndarray) -> np.ndarray:
        return take(np.ascontiguousarray(matrix.swapaxes(1, 2), np.float32), self.order, 1)

    def _unsorted(self, array: np.ndarray) -> np.ndarray:
        return take(array, np.argsort(self.order, axis=1), 1)
