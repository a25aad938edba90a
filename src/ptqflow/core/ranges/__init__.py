"""Choose the span of an activation's grid, by one of a table of methods."""

from collections.abc import Callable
from typing import Annotated

from ptqflow.core.quant_params import Scheme
from ptqflow.core.ranges import entropy, extremes, mse, percentile
from ptqflow.core.ranges.request import PLAIN_USE, Range, Request, Use
from ptqflow.core.statistics import TensorStatistics
from ptqflow.utils.options import OneOf

METHODS: dict[str, Callable[[Request], Range]] = {
    "minmax": extremes.overall,
    "average": extremes.mean_of_runs,
    "percentile": percentile.without_tails,
    "entropy": entropy.least_divergence,
    "mse": mse.least_error,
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
        # Any grid holds zero; an ordinary scale keeps the next layer's int32 bias precise.
        return 0.0, 1.0
    return METHODS[method](Request(statistics, scheme, percentile, use))
