"""The input of a range method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ptqflow.core.quant_params import Scheme
from ptqflow.core.statistics import TensorStatistics

Range = tuple[float, float]
Response = Callable[[np.ndarray], np.ndarray]


class Use(NamedTuple):
    """How a tensor's errors reach the rest of the model."""

    # The elementwise function after the tensor, such as SiLU. Errors are measured at its output.
    response: Response = lambda values: values
    # Squared clipping errors are multiplied by this. They share a sign and hit neighbouring values,
    # so they add up in the next layer's sums, where independent rounding errors partly cancel.
    clipping_weight: float = 2.0


PLAIN_USE = Use()
# The outliers that a MatMul or Gemm reads are the few tokens or features that decide its result,
# so this weight all but forbids clipping them.
MATRIX_USE = Use(clipping_weight=256.0)
# The clipping thresholds to try, as fractions of the tensor's minimum or maximum.
FRACTIONS = np.geomspace(1, 1 / 32, 96)


class Request(NamedTuple):
    statistics: TensorStatistics
    scheme: Scheme
    percentile: float
    use: Use
