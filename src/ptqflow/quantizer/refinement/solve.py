"""Fit one layer so that, on the inputs it really gets, it gives the float model's outputs.

1. Regression moves the float weights to take back errors that arrive with the inputs.
2. Each row's range is the share of its extremes that rounds with least error.
3. Compensated rounding picks the codes.
4. The bias takes up the mean error that is left.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import LayerWeights
from ptqflow.core.quant_params import QuantParams, reduce_blocks, row_strips
from ptqflow.quantizer.refinement.gptq import Hessian
from ptqflow.quantizer.refinement.regression import regress
from ptqflow.utils import parallel

# Wider layers are rounded in blocks of inputs, with no regression. This bounds the Hessian.
WIDEST_BLOCK = 4608
# A wider Conv is fitted in two halves of its channels, the second on what the first leaves. On
# ResNet-18 and ResNet-50 that saves a third of those layers' time, and costs under 0.1 dB.
HALVED_FROM = 2048
# Of the weights of a layer with many outputs. Rounding makes five arrays of that size.
ROUNDED_AT_ONCE = 12_000_000
# And of those whose ranges are searched, so that they stay in the cache.
SEARCHED_AT_ONCE = 131_072
WEIGHED_AT_ONCE = 1_000_000
MIN_DAMPING = 1e-3
FRACTIONS = (1.0, 0.96, 0.92, 0.87, 0.8, 0.7, 0.6, 0.5)
# A large weight often serves an input that the samples seldom showed, so clipping it costs extra.
CLIPPING_PENALTY = 3.0
# No position counts for more than this many times the median power.
MAX_ROW_POWER = 8

# Of a layer's inputs, in rising order.
Block = slice | np.ndarray
# (matrix, bias, fraction of the range) -> grid
WeightFitter = Callable[[np.ndarray, np.ndarray | None, np.ndarray | float], QuantParams]


@dataclass(frozen=True)
class Techniques:
    regression: bool = True
    range_search: bool = True
    compensation: bool = True
    bias_correction: bool = True

    @classmethod
    def of(cls, options: QuantizeOptions) -> "Techniques":
        compensated = options.rounding == "compensated"
        return cls(compensated, True, compensated, options.bias_correction)


class Clamp(NamedTuple):
    """The Relu or Clip that a layer's output reaches, directly or through an Add."""

    # Its input in the float model, at the same positions as the layer's outputs.
    inputs: np.ndarray
    low: float
    high: float


def solve_layer(
    matrix: np.ndarray,
    bias: np.ndarray | None,
    rows: np.ndarray,
    wanted: np.ndarray,
    fit_qparams: WeightFitter,
    techniques: Techniques,
    clamp: Clamp | None = None,
    taps: int = 1,
) -> LayerWeights:
    """`rows` is (groups, positions, inputs), and is overwritten. `wanted` has the outputs.

    The inputs are those of `taps` kernel positions, one after another.
    """
    groups, count, inputs = rows.shape
    original = matrix
    products = wanted if bias is None else wanted - bias.reshape(groups, 1, -1)
    sample_weights = _sample_weights(products)
    residual = _residual(products, rows, matrix, clamp)
    centre, energy = _weighted(rows, sample_weights, techniques.bias_correction)
    offset, _ = _weighted(residual, sample_weights, techniques.bias_correction)
    del products

    def corrected(weights: Callable[[slice], np.ndarray]) -> np.ndarray | None:
        if not techniques.bias_correction:
            return bias
        moved = [
            centre @ (original[:, s] - weights(s)).swapaxes(1, 2) for s in row_strips(original)
        ]
        missing = (offset + np.concatenate(moved, axis=2)).reshape(-1)
        return np.asarray(missing if bias is None else bias + missing, np.float32)

    def fitted_qparams() -> QuantParams:
        fraction = _best_fraction(matrix, energy, fit_qparams) if techniques.range_search else 1.0
        return fit_qparams(matrix, corrected(lambda strip: matrix[:, strip]), fraction)

    def finished(qparams: QuantParams, qvalues: np.ndarray) -> LayerWeights:
        return LayerWeights(
            qparams, qvalues, corrected(lambda s: qparams.rows(s).dequantize(qvalues[:, s]))
        )

    if not techniques.compensation:
        return finished(nearest := fitted_qparams(), nearest.quantize(matrix))
    blocks, regresses = _blocks(energy, taps), techniques.regression and inputs <= WIDEST_BLOCK
    for block in blocks:
        own = _columns(rows, block)
        # The fewer rows there are for each input, the less their products can be trusted.
        hessian = Hessian(own, MIN_DAMPING + own.shape[2] / count, energy.mean(1, keepdims=True))
        if regresses:
            matrix = _moved(matrix, block, regress(hessian, residual).swapaxes(1, 2))
        if block is blocks[-1]:
            del residual
        if block is blocks[0]:
            qparams = fitted_qparams()
            qvalues = np.empty(matrix.shape, qparams.scheme.storage)
        for strip in row_strips(matrix, ROUNDED_AT_ONCE * len(blocks)):
            weights = _columns(matrix[:, strip], block)
            qvalues[:, strip, block] = hessian.round(
                weights, qparams.rows(strip).expand_blocks(block)
            )
        if regresses and block is not blocks[-1]:
            moved = (
                qparams.expand_blocks(block).dequantize(qvalues[..., block]) - original[..., block]
            )
            residual -= parallel.matmul(own, moved.swapaxes(1, 2))
        del own, hessian
    return finished(qparams, qvalues)


def _blocks(energy: np.ndarray, taps: int) -> list[Block]:
    """The inputs that are fitted together, channel by channel, the strongest first."""
    inputs = energy.shape[1]
    count = max(-(-inputs // WIDEST_BLOCK), 2 if taps > 1 and inputs > HALVED_FROM else 1)
    if count == 1:
        return [slice(None)]
    order = np.argsort(-energy.reshape(-1, inputs // taps).sum(0), kind="stable")
    by_channel = np.arange(inputs).reshape(taps, -1).T[order].reshape(-1)
    return [np.sort(share) for share in np.array_split(by_channel, count)]


def _columns(stack: np.ndarray, block: Block) -> np.ndarray:
    if isinstance(block, slice):
        return stack[..., block]
    taken = np.empty((*stack.shape[:2], len(block)), stack.dtype)
    parallel.in_strips(lambda s: stack[:, s].take(block, 2, taken[:, s], "clip"), stack.shape[1])
    return taken


def _moved(matrix: np.ndarray, block: Block, step: np.ndarray) -> np.ndarray:
    moved = matrix.copy()
    moved[..., block] += step
    return moved


def _residual(
    products: np.ndarray, rows: np.ndarray, matrix: np.ndarray, clamp: Clamp | None
) -> np.ndarray:
    """Only the error that gets past the clamp is worth taking back.

    Most of a late layer's outputs are cut off, and a fit to those would spoil the few that count.
    """
    residual = np.empty(products.shape, np.float32)

    def fill(strip: slice) -> None:
        error = products[:, strip] - rows[:, strip] @ matrix.swapaxes(1, 2)
        if clamp:
            z, bounds = clamp.inputs[:, strip], (clamp.low, clamp.high)
            error = np.clip(z, *bounds) - np.clip(z - error, *bounds)
        residual[:, strip] = error

    parallel.in_strips(fill, rows.shape[1], parallel.strip_width(rows.shape[1]))
    return residual


def _weighted(
    array: np.ndarray, weights: np.ndarray, centred: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Weigh the positions in place. Gives each column's mean before, and its energy afterwards."""
    strips, shares = row_strips(array, WEIGHED_AT_ONCE), weights / weights.sum()
    mean = np.sum(parallel.each(lambda s: shares[None, s] @ array[:, s], strips), 0)

    def energy_of(strip: slice) -> np.ndarray:
        part, outliers = array[:, strip], np.flatnonzero(weights[strip] < 1)
        if centred:
            part -= mean
        part[:, outliers] *= np.sqrt(weights[strip][outliers, None])
        return np.asarray(np.einsum("gni,gni->gi", part, part))

    return mean, np.sum(parallel.each(energy_of, strips), 0)


def _sample_weights(wanted: np.ndarray) -> np.ndarray:
    """Each position's weight in the fit.

    Transformers give a few tokens huge values, which the next normalization scales down again.
    Unweighted, those tokens' errors would decide the fit for all the others.
    """
    power = np.einsum("gno,gno->n", wanted, wanted)
    limit = MAX_ROW_POWER * np.median(power)
    return np.asarray(limit / np.maximum(power, limit) if limit else np.ones_like(power))


def _best_fraction(
    matrix: np.ndarray, energy: np.ndarray, fit_qparams: WeightFitter
) -> np.ndarray | float:
    importance = (energy + energy.mean(1, keepdims=True))[..., None]
    has_blocks = fit_qparams(matrix[:, :1], None, 1.0).blocks is not None
    extremes = np.stack([matrix.min(2), matrix.max(2)], axis=2)
    tensor_qparams = (
        [] if has_blocks else [fit_qparams(extremes, None, fraction) for fraction in FRACTIONS]
    )

    def errors_of(strip: slice) -> np.ndarray:
        part = np.ascontiguousarray(matrix[:, strip])
        own = [g.rows(strip) for g in tensor_qparams] or [
            fit_qparams(part, None, f) for f in FRACTIONS
        ]
        return np.array([_row_errors(part, qparams, importance) for qparams in own])

    strips = row_strips(matrix, SEARCHED_AT_ONCE)
    pieces = parallel.ordered_map(errors_of, strips, min(parallel.cores(), len(strips)))
    if tensor_qparams and tensor_qparams[0].scale.size == 1:
        return FRACTIONS[int(np.sum([errors.sum((1, 2, 3)) for errors in pieces], 0).argmin())]
    return np.concatenate([np.array(FRACTIONS)[errors.argmin(0)] for errors in pieces], axis=1)


def _row_errors(matrix: np.ndarray, qparams: QuantParams, importance: np.ndarray) -> np.ndarray:
    """For each row, or each block of one."""
    blocks, qparams = qparams.blocks, qparams.expand_blocks()
    distance = np.abs(qparams.fake_quantize(matrix) - matrix)
    clipped = np.maximum(distance - qparams.scale / 2, 0)
    squares = np.square(distance) + CLIPPING_PENALTY * np.square(clipped)
    if blocks:
        return reduce_blocks(np.add, squares * importance.swapaxes(1, 2), blocks)
    return np.asarray(squares @ importance)
