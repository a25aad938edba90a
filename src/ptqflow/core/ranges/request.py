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

    # The elementwise function, such as SiLU, that follows the tensor. Errors count after it.
    response: Response = lambda values: values
    # Rounding errors are independent and cancel in the next layer's sums. Clipping errors share a
    # sign and fall on neighbouring values, so they count this many times over.
    clipping_weight: float = 2.0


PLAIN_USE = Use()
# The outliers that a MatMul or Gemm reads are the few tokens or features that decide its result,
# so this weight all but forbids clipping them.
MATRIX_USE = Use(clipping_weight=256.0)
# The clipping thresholds to try, as fractions of an extreme. Finer steps would take more time.
FRACTIONS = np.geomspace(1, 1 / 32, 96)


class Request(NamedTuple):
    statistics: TensorStatistics
    scheme: Scheme
    percentile: float
    use: Use
