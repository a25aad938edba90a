"""Range methods: from an activation's statistics to the (low, high) that its scale must cover.

`request.py` defines a method's input. `mse.py` is the default method.
"""

from collections.abc import Callable
from typing import Annotated

from ptqflow.core.quant_params import Scheme
from ptqflow.core.ranges import entropy, minmax, mse, percentile
from ptqflow.core.ranges.request import PLAIN_USE, Range, Request, Use
from ptqflow.core.statistics import TensorStatistics
from ptqflow.utils.options import OneOf

METHODS: dict[str, Callable[[Request], Range]] = {
    "minmax": minmax.overall,
    "average": minmax.mean_of_runs,
    "percentile": percentile.without_tails,
    "entropy": entropy.min_divergence,
    "mse": mse.min_error,
}
Method = Annotated[str, OneOf(METHODS)]


def choose_range(
    statistics: TensorStatistics,
    method: Method,
    scheme: Scheme,
    percentile: float = 99.999,
    use: Use = PLAIN_USE,
) -> Range:
    if statistics.minimum == statistics.maximum == 0:
        # Any range represents 0. A moderate scale keeps the next layer's int32 bias precise.
        return 0.0, 1.0
    return METHODS[method](Request(statistics, scheme, percentile, use))
