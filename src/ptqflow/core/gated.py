"""Choose the input and output scales of x * gate(x), such as SiLU or hard-swish, together.

In 8 bits such a function is a table from 256 input values to 256 output values. Its error depends
on how the two scales happen to align, which the usual estimate, scale^2 / 12, cannot predict. So
the table's exact squared error on the histogram of x is computed for many pairs of scales.
"""

from collections.abc import Callable

import numpy as np

from ptqflow.core.quant_params import QuantParams
from ptqflow.core.statistics import TensorStatistics

# The search multiplies the width of each calibrated range by these factors.
INPUT_STRETCHES = np.geomspace(0.85, 1.18, 33)
OUTPUT_STRETCHES = np.geomspace(0.8, 1.25, 65)


def align_qparams(
    statistics: TensorStatistics,
    gate: Callable[[np.ndarray], np.ndarray],
    qparams: tuple[QuantParams, QuantParams, QuantParams],
    clipping_weight: float,
    output_is_free: bool,
) -> tuple[QuantParams, QuantParams]:
    """Return the parameters for x and for the product that give the least squared error.

    `qparams` holds the current parameters of x, gate(x) and the product. The product's scale
    changes only if `output_is_free`, meaning that no other tensor shares that scale.
    """
    x_qparams, gate_qparams, product_qparams = qparams
    inputs = _stretched(x_qparams, INPUT_STRETCHES)
    outputs = _stretched(product_qparams, OUTPUT_STRETCHES if output_is_free else np.ones(1))
    lowest, highest = (q - outputs.zero_point.astype(np.float32) for q in outputs.scheme.limits)

    # Cumulative sums of 1, y and y^2 over the histogram, where y is the float result.
    edges, bin_counts = statistics.histogram.edges, statistics.histogram.counts
    centres = (edges[:-1] + edges[1:]) / 2
    y = centres * gate(centres)
    moments = [np.concatenate([[0], np.cumsum(bin_counts * y**power)]) for power in range(3)]

    # `count`, `sum_y`, `sum_y2` and `products` have a row for each input scale and a column for
    # each quantized value of x. One more column at each end stands for the clipped values.
    qmin, qmax = x_qparams.scheme.limits
    x, infinity = inputs.dequantize(np.arange(qmin, qmax + 1)), np.full(inputs.scale.shape, np.inf)
    bounds = np.hstack([-infinity, x - inputs.scale / 2, x[:, -1:] + inputs.scale / 2, infinity])
    count, sum_y, sum_y2 = (np.diff(np.interp(bounds, edges, moment)) for moment in moments)
    columns = np.pad(np.arange(qmax - qmin + 1), 1, "edge")
    products = (x * gate_qparams.fake_quantize(gate(x)))[:, columns]

    def errors(row: int) -> np.ndarray:
        """The weighted sum of (result - y)^2 for one input scale and every output scale."""
        steps = outputs.scheme.nearest(products[row] / outputs.scale)
        clipped = np.minimum(np.maximum(steps, lowest), highest)
        weights = np.where(clipped == steps, 1.0, clipping_weight)
        weights[:, [0, -1]] = clipping_weight
        results = (clipped * outputs.scale).astype(np.float64)
        weighted = weights * results
        squares, cross = (weighted * results) @ count[row], weighted @ sum_y[row]
        return np.asarray(squares - 2 * cross + weights @ sum_y2[row])

    table = np.array([errors(row) for row in range(len(INPUT_STRETCHES))])
    best_input, best_output = np.unravel_index(table.argmin(), table.shape)
    return _row(inputs, int(best_input)), _row(outputs, int(best_output))


def _stretched(qparams: QuantParams, factors: np.ndarray) -> QuantParams:
    """Scale the range's width, giving a row per factor. An asymmetric range keeps its low end."""
    if factors.size == 1 or qparams.scheme.symmetric:
        scale = np.asarray(qparams.scale * factors[:, None], np.float32)
        return QuantParams(qparams.scheme, scale, np.broadcast_to(qparams.zero_point, scale.shape))
    low, high = qparams.dequantize(np.array(qparams.scheme.limits))
    return qparams.scheme.fit(low, low + (high - low) * factors[:, None])


def _row(rows: QuantParams, n: int) -> QuantParams:
    return QuantParams(rows.scheme, np.array(rows.scale[n, 0]), np.array(rows.zero_point[n, 0]))
