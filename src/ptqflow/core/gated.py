"""Choose the two grids around x * gate(x) together.

On integers, SiLU and hard-swish map each of 256 input codes to one output code. How near those
results fall to the output's steps is a matter of how the two scales happen to align, which no
model of the noise can tell. So the whole table is scored exactly, for many pairs of scales.
"""

from collections.abc import Callable

import numpy as np

from ptqflow.core.quant_params import QuantParams
from ptqflow.core.statistics import TensorStatistics

INPUT_STRETCHES = np.geomspace(0.85, 1.18, 33)
OUTPUT_STRETCHES = np.geomspace(0.8, 1.25, 65)


def align_qparams(
    seen: TensorStatistics,
    gate: Callable[[np.ndarray], np.ndarray],
    tensor_qparams: tuple[QuantParams, QuantParams, QuantParams],
    clipping_weight: float,
    output_is_free: bool,
) -> tuple[QuantParams, QuantParams]:
    """From the grids of x, the gate and the product, to new ones for x and the product."""
    of_x, of_gate, of_product = tensor_qparams
    edges, in_bins = seen.histogram.edges, seen.histogram.counts
    centres = (edges[:-1] + edges[1:]) / 2
    wanted = centres * gate(centres)
    moments = [np.concatenate([[0], np.cumsum(in_bins * wanted**power)]) for power in range(3)]
    outputs = _stretched(of_product, OUTPUT_STRETCHES if output_is_free else np.ones(1))
    lowest, highest = (
        code - outputs.zero_point.astype(np.float32) for code in outputs.scheme.limits
    )
    first, last = of_x.scheme.limits
    cells = np.pad(np.arange(last - first + 1), 1, "edge")

    inputs = _stretched(of_x, INPUT_STRETCHES)
    # A row for each input grid. Values past its ends have a cell of their own.
    x, far = inputs.dequantize(np.arange(first, last + 1)), np.full(inputs.scale.shape, np.inf)
    borders = np.hstack([-far, x - inputs.scale / 2, x[:, -1:] + inputs.scale / 2, far])
    counts, totals, squares = (np.diff(np.interp(borders, edges, moment)) for moment in moments)
    products = (x * of_gate.fake_quantize(gate(x)))[:, cells]

    def errors(row: int) -> np.ndarray:
        """For each output grid."""
        steps = outputs.scheme.nearest(products[row] / outputs.scale)
        inside = np.minimum(np.maximum(steps, lowest), highest)
        weights = np.where(inside == steps, 1.0, clipping_weight)
        weights[:, [0, -1]] = clipping_weight
        given = (inside * outputs.scale).astype(np.float64)
        weighted = weights * given
        return np.asarray(
            (weighted * given) @ counts[row] - 2 * (weighted @ totals[row]) + weights @ squares[row]
        )

    table = np.array([errors(row) for row in range(len(INPUT_STRETCHES))])
    best_input, best_output = np.unravel_index(table.argmin(), table.shape)
    return _row(inputs, int(best_input)), _row(outputs, int(best_output))


def _stretched(qparams: QuantParams, factors: np.ndarray) -> QuantParams:
    """A column of grids that start where `grid` does, and end sooner or later."""
    low, high = qparams.dequantize(np.array(qparams.scheme.limits))
    if factors.size == 1 or qparams.scheme.symmetric:
        scale = np.float32(qparams.scale * factors[:, None])
        return QuantParams(
            qparams.scheme, np.asarray(scale), np.broadcast_to(qparams.zero_point, scale.shape)
        )
    return qparams.scheme.fit(low, low + (high - low) * factors[:, None])


def _row(tensor_qparams: QuantParams, index: int) -> QuantParams:
    return QuantParams(
        tensor_qparams.scheme,
        np.array(tensor_qparams.scale[index, 0]),
        np.array(tensor_qparams.zero_point[index, 0]),
    )
