"""The input of a range method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ptqflow.core.quant_params import Scheme
from ptqflow.core.statistics import TensorStatistics

Range = tuple[float, float]
Response = Callable[[np.ndarray], np.ndarray]


class Use(NamedTuple):
    """What the nodes after a tensor do to its errors. The MSE method weighs errors by this."""

    # The elementwise function after the tensor, such as SiLU. Errors are measured at its output.
    response: Response = lambda values: values
    # Squared clipping errors count this many times as much as squared rounding errors. Neighbouring
    # clipping errors share a sign and add up in the next layer, but rounding errors partly cancel.
    clipping_weight: float = 2.0


PLAIN_USE = Use()
# Almost rules out clipping the input of a MatMul or Gemm, where a few outliers decide the result.
MATRIX_USE = Use(clipping_weight=256.0)
# The clipping thresholds to try, as fractions of the tensor's minimum or maximum.
FRACTIONS = np.geomspace(1, 1 / 32, 96)


class Request(NamedTuple):
    statistics: TensorStatistics
    scheme: Scheme
    percentile: float
    use: Use
