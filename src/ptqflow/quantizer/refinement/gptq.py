"""GPTQ (Frantar et al., arXiv:2210.17323), in QuIP's LDLQ form (Chee et al., arXiv:2307.13304).

For a layer's inputs X and the Hessian H = X^T X, the output error is (W - Q)^T H (W - Q). The
weights are rounded one input at a time, and compensate for the errors E = W - Q made so far.
With the Cholesky factor H = L L^T, and k running from the last input down,

    Q[k] = round(W[k] + sum over j > k of L[j, k] / L[k, k] * E[j])

This gives the same Q as GPTQ, without inverting H. Arrays have a first axis for a Conv's groups.
"""

import functools
import itertools

import numpy as np

from ptqflow.core.quant_params import QuantParams
from ptqflow.quantizer.refinement.cholesky import Cholesky, take
from ptqflow.quantizer.refinement.gram import Gram
from ptqflow.utils import parallel

# As in GPTQ's lazy batches, one matrix product propagates the errors of this many inputs.
BLOCK = 128
# Each entry d of H's diagonal is raised by damping * (d + MEAN_SHARE * the mean of all d).
# The second term stops large changes to the weights of an input that was always near 0.
MEAN_SHARE = 0.3


class Hessian:
    """The damped H = X^T X, factored once for both the regression and the rounding."""

    def __init__(self, X: np.ndarray, damping: float, mean_energy: np.ndarray) -> None:
        """`mean_energy` is the mean of H's diagonal for the whole layer. X may be only a part."""
        self.gram = Gram(X)
        H = self.gram.matrix()
        diagonal = np.einsum("gii->gi", H)
        energy = diagonal.copy()
        ridge = damping * (energy + MEAN_SHARE * mean_energy)
        # The two tiny terms keep H positive definite where a group's inputs are all zero.
        self.ridge = ridge + 1e-12 * mean_energy.max() + 1e-30
        diagonal += self.ridge
        # GPTQ's act-order: rounding starts at the end of this order, with the strongest inputs.
        self.order = np.argsort(energy, axis=1, kind="stable")
        self._factor = Cholesky(H, self.order)

    def error_weights(self) -> np.ndarray:
        """L[k, k]^2 for each input k: what its squared rounding error costs after compensation."""
        return self._unsorted(np.square(np.einsum("gii->gi", self._factor.L))[..., None])[..., 0]

    def whiten(self, B: np.ndarray) -> np.ndarray:
        """L^-1 B, for B of (groups, inputs, outputs)."""
        return self._factor.solve(take(B, self.order, 1), transposed=False)

    def unwhiten(self, Z: np.ndarray) -> np.ndarray:
        """L^-T Z, so that `unwhiten(whiten(B))` is H^-1 B. Z is overwritten."""
        return self._unsorted(self._factor.solve(Z, transposed=True))

    def round(self, matrix: np.ndarray, qparams: QuantParams) -> np.ndarray:
        """Quantize a (groups, outputs, inputs) matrix. `qparams` must have its blocks expanded."""
        # W, Q and E are (groups, inputs, outputs), in units of the scale.
        W = self._sorted(matrix / qparams.scale + qparams.zero_point)
        # With per-block scales S, the unit differs between inputs, so E is multiplied by S.
        S = self._sorted(qparams.scale) if qparams.scale.shape[2:] > (1,) else None
        E, Q = np.zeros_like(W), np.empty_like(W)
        L = self._factor.L
        pivots = np.einsum("gii->gi", L)[:, :, None].copy()
        (qmin, qmax), nearest = qparams.scheme.limits, qparams.scheme.nearest
        blocks = [slice(max(stop - BLOCK, 0), stop) for stop in range(W.shape[1], 0, -BLOCK)]

        def carried_from(done: slice, block: slice) -> np.ndarray:
            return parallel.matmul_by_columns(L[:, done, block].mT, E[:, done])

        def round_block(block: slice, carried: np.ndarray) -> None:
            U = np.divide(L[:, block, block].mT, pivots[:, block], order="C")
            w, e, q = (array[:, block] for array in (W, E, Q))
            s = None if S is None else S[:, block]
            carried /= pivots[:, block]
            for i in reversed(range(U.shape[1])):
                value = (U[:, i : i + 1, i + 1 :] @ e[:, i + 1 :])[:, 0]
                value += carried[:, i]
                if s is not None:
                    value /= s[:, i]
                value += w[:, i]
                np.minimum(np.maximum(nearest(value), qmin), qmax, out=q[:, i])
                error = np.subtract(w[:, i], q[:, i], out=e[:, i])
                if s is not None:
                    error *= s[:, i]

        # While one thread rounds a block, the other threads propagate the errors of the finished
        # blocks to the following block.
        carried = np.zeros_like(W[:, blocks[0]])
        for block, following in itertools.pairwise(blocks):
            _, older = parallel.together(
                functools.partial(round_block, block, carried),
                functools.partial(carried_from, slice(block.stop, None), following),
            )
            carried = older + carried_from(block, following)
        round_block(blocks[-1], carried)
        return self._unsorted(Q.astype(qparams.scheme.storage)).mT

    def _sorted(self, matrix: np.ndarray) -> np.ndarray:
        return take(np.ascontiguousarray(matrix.mT, np.float32), self.order, 1)

    def _unsorted(self, array: np.ndarray) -> np.ndarray:
        return take(array, np.argsort(self.order, axis=1), 1)
