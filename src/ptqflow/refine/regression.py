"""The change to a layer's weights that best predicts the error left in its outputs.

Plain least squares would also fit the accidents of the calibration samples. So it is solved for
two halves of them: where the halves agree is signal, and where they differ is noise. Each
direction of the solution is kept in the share that is signal, as a Wiener filter does.
"""

import numpy as np
import scipy

from ptqflow.base import parallel
from ptqflow.refine.rounding import Hessian

# Signal and noise are averaged over at least this many numbers.
POOL = 128


def regress(hessian: Hessian, rows: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """(groups, inputs, outputs). The first and second half of `rows` come from other samples."""
    middle = rows.shape[1] // 2
    first, second = (
        hessian.whiten(parallel.matmul(rows[:, half].swapaxes(1, 2), residual[:, half]))
        for half in (slice(middle), slice(middle, None))
    )
    both = first + second
    width = -(-POOL // both.shape[2])
    total, noise = (
        scipy.ndimage.uniform_filter1d(np.square(part, dtype=np.float64).mean(2), width, axis=1)
        for part in (both, first - second)
    )
    share = np.clip(1 - noise / np.maximum(total, 1e-300), 0, 1)
    return hessian.unwhiten(both * share[..., None].astype(np.float32))
