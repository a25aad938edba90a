"""Choose how far to clip weights: the fraction of the min-max range with the least error.

    error = sum over inputs j of importance_j * ((W_j - Q_j)^2 + CLIPPING_PENALTY * clipped_j^2)

Q is W rounded to nearest. `solve.py` says how important each input is.
"""

from collections.abc import Callable

import numpy as np

from ptqflow.core.quant_params import QuantParams, reduce_blocks, row_strips
from ptqflow.utils import parallel

# The list is short because each fraction takes one pass over the weights.
FRACTIONS = (1.0, 0.96, 0.92, 0.87, 0.8, 0.7, 0.6, 0.5)
# A large weight often serves an input that was rare in the samples, so clipping it costs extra.
CLIPPING_PENALTY = 3.0
# A strip of this many weights stays in the cache while all the fractions are tried.
STRIP_ELEMENTS = 131_072

# Fits scales and zero points, given a matrix, its bias, and the fraction of each range to keep.
FitQParams = Callable[[np.ndarray, np.ndarray | None, np.ndarray | float], QuantParams]


def best_fraction(
    W: np.ndarray, importance: np.ndarray, fit_qparams: FitQParams
) -> np.ndarray | float:
    """One fraction for each scale: of the tensor, of each output channel, or of each block."""
    first_row = fit_qparams(W[:, :1], None, 1.0)
    has_blocks = first_row.blocks is not None
    extremes = np.concatenate(first_row.scheme.row_ranges(W), axis=2)
    whole = [] if has_blocks else [fit_qparams(extremes, None, f) for f in FRACTIONS]

    def errors_of(strip: slice) -> np.ndarray:
        part = np.ascontiguousarray(W[:, strip])
        if has_blocks:
            candidates = [fit_qparams(part, None, fraction) for fraction in FRACTIONS]
        else:
            candidates = [qparams.rows(strip) for qparams in whole]
        return np.array([_errors(part, qparams, importance) for qparams in candidates])

    strips = row_strips(W, STRIP_ELEMENTS)
    by_strip = parallel.ordered_map(errors_of, strips, min(parallel.cores(), len(strips)))
    if not has_blocks and whole[0].scale.size == 1:
        return FRACTIONS[int(np.sum([errors.sum((1, 2, 3)) for errors in by_strip], 0).argmin())]
    return np.concatenate([np.array(FRACTIONS)[errors.argmin(0)] for errors in by_strip], axis=1)


def _errors(W: np.ndarray, qparams: QuantParams, importance: np.ndarray) -> np.ndarray:
    """The error of each row, or of each block in each row."""
    blocks, qparams = qparams.blocks, qparams.expand_blocks()
    distance = np.abs(qparams.fake_quantize(W) - W)
    clipped = np.maximum(distance - np.abs(qparams.scale) / 2, 0)
    squares = np.square(distance) + CLIPPING_PENALTY * np.square(clipped)
    if blocks:
        return reduce_blocks(np.add, squares * importance[:, None], blocks)
    return np.asarray(squares @ importance[..., None])
