"""Quantize embedding tables, recurrent matrices and other large constants."""

import dataclasses

import numpy as np

from ptqflow.backends.schemes import weight_scheme
from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import LayerWeights, Precision
from ptqflow.core.quant_params import QuantParams, Scheme, block_lengths, reduce_blocks
from ptqflow.graph.constants import Constant


def fit_constant(
    constant: Constant, precision: Precision, target: Target, options: QuantizeOptions
) -> LayerWeights:
    matrix = constant.matrix()
    if precision == "dynamic":
        scheme = weight_scheme(target, options, can_saturate=True)
        return quantize_symmetric(matrix, scheme, options.per_channel, blocks=None)
    blocks = table_blocks(constant, options.block)
    if blocks is None:
        options = dataclasses.replace(options, weight_dtype="int8")
    scheme = weight_scheme(target, options, can_saturate=False)
    return quantize_symmetric(matrix, scheme, per_row=True, blocks=blocks)


def table_blocks(constant: Constant, size: int | None) -> tuple[int, ...] | None:
    """Return the lengths of the blocks in a table's row, or None if it cannot have blocks."""
    is_plain_table = constant.is_table and len(constant.shape) == 2 and constant.leading
    # Two 4-bit values share a byte, so a block's length must be even.
    if not is_plain_table or not size or size % 2:
        return None
    return block_lengths(constant.shape[1], size)


def quantize_symmetric(
    matrix: np.ndarray, scheme: Scheme, per_row: bool, blocks: tuple[int, ...] | None
) -> LayerWeights:
    """The range is symmetric because the LSTM kernel takes only one zero point per direction."""
    if blocks:
        low, high = (reduce_blocks(f, matrix, blocks) for f in (np.minimum, np.maximum))
    else:
        axes = 2 if per_row else (1, 2)
        low, high = matrix.min(axes, keepdims=True), matrix.max(axes, keepdims=True)
    peak = np.maximum(-low, high)
    scale = scheme.fit(-peak, peak).scale
    zero_point = np.full(scale.shape, scheme.middle, scheme.storage)
    qparams = QuantParams(scheme, scale, zero_point, blocks)
    return LayerWeights(qparams, qparams.quantize(matrix), None)
