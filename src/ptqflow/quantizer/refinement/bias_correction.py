"""Bias correction (Nagel et al., 2019, arXiv:1906.04721), measured on samples.

Quantized weights Q shift the mean of a layer's output, and so do the errors in its inputs X. With
the residual R = Y - X W^T - b against the float model's outputs Y, the bias that removes both is

    b + E[R] + E[X] (W - Q)^T
"""

from collections.abc import Callable

import numpy as np

from ptqflow.core.quant_params import row_strips

# Returns a slice of a matrix's rows, so that a large Q is never dequantized all at once.
Rows = Callable[[slice], np.ndarray]


def corrected_bias(
    b: np.ndarray | None, mean_R: np.ndarray, mean_X: np.ndarray, W: np.ndarray, Q: Rows
) -> np.ndarray:
    shifts = [mean_X @ (W[:, rows] - Q(rows)).mT for rows in row_strips(W)]
    correction = (mean_R + np.concatenate(shifts, axis=2)).reshape(-1)
    return np.asarray(correction if b is None else b + correction, np.float32)
