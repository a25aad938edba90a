"""Move a layer's float weights to cancel the errors that arrive with its inputs.

For the residual R = Y - X W^T, least squares changes W by H^-1 X^T R = L^-T Z, where
H = X^T X = L L^T and Z = L^-1 X^T R. That change would overfit. So Z is split into Z1 and Z2, one
from each half of the samples. Z1 + Z2 is signal plus noise, and Z1 - Z2 is noise alone. As in a
Wiener filter, each row of Z is then multiplied by the share of it that is signal:

    1 - |Z1 - Z2|^2 / |Z1 + Z2|^2
"""

import numpy as np
import scipy

from ptqflow.quantizer.refinement.gptq import Hessian
from ptqflow.utils.parallel import each

# |Z1 - Z2|^2 and |Z1 + Z2|^2 are averaged over at least this many entries, to steady their ratio.
MIN_POOLED = 128


def regress(hessian: Hessian, residual: np.ndarray) -> np.ndarray:
    """Return the change to W, as (groups, inputs, outputs)."""
    # Positions are in the order of the samples, so the two halves come from different samples.
    middle = residual.shape[1] // 2
    halves = [slice(middle), slice(middle, None)]
    Z1, Z2 = each(hessian.whiten, hessian.gram.cross(residual, halves))
    Z = Z1 + Z2
    width = -(-MIN_POOLED // Z.shape[2])
    total, noise = _pooled_power(Z, width), _pooled_power(Z1 - Z2, width)
    share = np.clip(1 - noise / np.maximum(total, 1e-300), 0, 1)
    Z *= share[..., None].astype(np.float32)
    return hessian.unwhiten(Z)


def _pooled_power(Z: np.ndarray, width: int) -> np.ndarray:
    """Each row's power, averaged over `width` neighbouring rows."""
    power = np.einsum("gio,gio->gi", Z, Z).astype(np.float64)
    if width >= 2 * power.shape[1]:
        return np.asarray(power.mean(1, keepdims=True))
    return np.asarray(scipy.ndimage.uniform_filter1d(power, width, axis=1))
