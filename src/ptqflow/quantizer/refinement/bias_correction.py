"""Bias correction (Nagel et al., 2019, arXiv:1906.04721), measured on samples.

Quantized weights Q shift the mean of a layer's output, and so do the errors in its inputs X. With
the residual R = Y - X W^T - b against the float model's outputs Y, the bias that removes both is

    b + E[R] + E[X] (W - Q)^T
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ptqflow.core.quant_params import row_strips


class BiasCorrection(NamedTuple):
    W: np.ndarray
    b: np.ndarray | None
    mean_input: np.ndarray
    mean_residual: np.ndarray

    def bias_for(self, Q: Callable[[slice], np.ndarray]) -> np.ndarray:
        """`Q` gives a strip of rows at a time, so that no copy of a whole matrix is needed."""
        shifts = [
            self.mean_input @ (self.W[:, rows] - Q(rows)).swapaxes(1, 2)
            for rows in row_strips(self.W)
        ]
        correction = (self.mean_residual + np.concatenate(shifts, axis=2)).reshape(-1)
        return np.asarray(correction if self.b is None else self.b + correction, np.float32)
