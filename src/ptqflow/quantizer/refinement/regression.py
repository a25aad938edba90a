"""The change to a layer's weights that best predicts the error left in its outputs.

Plain least squares would also fit the accidents of the calibration samples. So it is solved for
two halves of them: where the halves agree is signal, and where they differ is noise. Each
direction of the solution is kept in the share that is signal, as a Wiener filter does.
"""

import numpy as np
import scipy

from ptqflow.quantizer.refinement.gptq import Hessian
from ptqflow.utils.parallel import each

# Signal and noise are averaged over at least this many numbers.
POOL = 128


def regress(hessian: Hessian, residual: np.ndarray) -> np.ndarray:
    """(groups, inputs, outputs). The two halves of the positions come from other samples."""
    middle = residual.shape[1] // 2
    halves = [slice(middle), slice(middle, None)]
    first, second = each(hessian.whiten, hessian.products.with_errors(residual, halves))
    both = first + second
    width = -(-POOL // both.shape[2])
    total, noise = (_pooled_power(part, width) for part in (both, first - second))
    share = np.clip(1 - noise / np.maximum(total, 1e-300), 0, 1)
    both *= share[..., None].astype(np.float32)
    return hessian.unwhiten(both)


def _pooled_power(part: np.ndarray, width: int) -> np.ndarray:
    power = np.einsum("gio,gio->gi", part, part).astype(np.float64)
    if width >= 2 * power.shape[1]:
        return np.asarray(power.mean(1, keepdims=True))
    return np.asarray(scipy.ndimage.uniform_filter1d(power, width, axis=1))
