"""Fit one layer's quantized weights and bias, to minimize |Y - X Q^T - b|^2.

X (groups, positions, inputs) has the layer's inputs in the quantized model, one row for each token
or Conv window. Y (groups, positions, outputs) has the float model's outputs at the same positions.
W (groups, outputs, inputs) has the float weights, and Q the quantized ones.

1. `regression.py` moves W to cancel the errors that arrive with X.
2. `clipping.py` chooses the weights' ranges.
3. `gptq.py` rounds W to Q.
4. `bias_correction.py` moves b to cancel the mean error that is left.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import LayerWeights
from ptqflow.core.quant_params import QuantParams, row_strips
from ptqflow.core.weight_pairs import limit_pairs
from ptqflow.quantizer.refinement.bias_correction import Rows, corrected_bias
from ptqflow.quantizer.refinement.clipping import FitQParams, best_fraction
from ptqflow.quantizer.refinement.gptq import Hessian
from ptqflow.quantizer.refinement.regression import regress
from ptqflow.utils import parallel

# To bound the Hessian's memory, a layer with more inputs than this is rounded in chunks of inputs,
# without regression. A 3x3 Conv of 512 channels just fits.
MAX_CHUNK_INPUTS = 4608
# A Conv with more inputs than this is fitted in two chunks, and the second corrects the first's
# error. On ResNet-18 and ResNet-50 this saves a third of such a layer's fitting time, and loses
# under 0.1 dB.
MAX_UNSPLIT_CONV_INPUTS = 2048
# These bound the memory of temporary arrays, in elements. GPTQ makes five arrays per strip.
GPTQ_STRIP_ELEMENTS, WEIGHTING_STRIP_ELEMENTS = 12_000_000, 1_000_000
# Keeps the Hessian positive definite, however many positions there are.
MIN_DAMPING = 1e-3
# A position with over 8 times the median output power is weighted down to that level in the fit.
MAX_POSITION_POWER = 8

# The indices of the inputs that are fitted together, in ascending order.
Chunk = slice | np.ndarray


@dataclass(frozen=True)
class Techniques:
    regression: bool = True
    range_search: bool = True
    gptq: bool = True
    bias_correction: bool = True

    @classmethod
    def of(cls, options: QuantizeOptions) -> "Techniques":
        gptq = options.rounding == "compensated"
        return cls(regression=gptq, gptq=gptq, bias_correction=options.bias_correction)


class Clamp(NamedTuple):
    """The Relu or Clip that follows a layer, directly or after an Add."""

    # The clamp's input in the float model, at the same positions as Y.
    inputs: np.ndarray
    low: float
    high: float


def solve_layer(
    W: np.ndarray,
    bias: np.ndarray | None,
    X: np.ndarray,
    Y: np.ndarray,
    fit_qparams: FitQParams,
    techniques: Techniques,
    clamp: Clamp | None = None,
    taps: int = 1,
    importance: np.ndarray | None = None,
) -> LayerWeights:
    """Fit the layer, and overwrite X in doing so.

    `taps` is a Conv's kernel size, such as 9 for 3x3. X's columns hold all channels of the first
    tap, then all channels of the second, and so on.
    """
    groups, positions, inputs = X.shape
    float_W = W
    Y = Y if bias is None else Y - bias.reshape(groups, 1, -1)
    position_weights = _position_weights(Y)
    if importance is not None:
        # One backward pass gives a noisy importance, so it sets only half of the weight.
        position_weights = (position_weights + importance) / (1 + importance.max())
    residual = _residual(Y, X, W, clamp)
    del Y
    # Bias correction removes the mean error, so the weights are then fitted to centred data.
    corrects_bias = techniques.bias_correction
    mean_X, energy = _centre_and_weigh(X, position_weights, corrects_bias)
    mean_R, _ = _centre_and_weigh(residual, position_weights, corrects_bias)

    def bias_for(Q: Rows) -> np.ndarray | None:
        return corrected_bias(bias, mean_R, mean_X, float_W, Q) if corrects_bias else bias

    def choose_qparams(W: np.ndarray, hessian: Hessian | None = None) -> QuantParams:
        # An input counts by its energy, plus the mean energy in case it is rare in the samples.
        # A block's few weights are worth a closer fit: by what GPTQ leaves of each one's error.
        by_input = energy + energy.mean(1, keepdims=True)
        if hessian and fit_qparams(W[:, :1], None, 1.0).blocks:
            by_input = hessian.error_weights()
        fraction = best_fraction(W, by_input, fit_qparams) if techniques.range_search else 1.0
        return fit_qparams(W, bias_for(lambda rows: W[:, rows]), fraction)

    def result(qparams: QuantParams, qvalues: np.ndarray) -> LayerWeights:
        corrected = bias_for(lambda rows: qparams.rows(rows).dequantize(qvalues[:, rows]))
        return LayerWeights(qparams, qvalues, corrected)

    if not techniques.gptq:
        qparams = choose_qparams(W)
        return result(qparams, qparams.quantize(W))
    chunks = _chunks(energy, taps)
    regresses = techniques.regression and inputs <= MAX_CHUNK_INPUTS
    W = W.copy() if regresses else W
    for chunk in chunks:
        X_chunk = _columns(X, chunk)
        # The fewer positions there are for each input, the less the Hessian can be trusted.
        damping = MIN_DAMPING + X_chunk.shape[2] / positions
        hessian = Hessian(X_chunk, damping, energy.mean(1, keepdims=True))
        if regresses:
            W[..., chunk] += regress(hessian, residual).mT
        if chunk is chunks[-1]:
            del residual  # Frees memory for the rounding.
        if chunk is chunks[0]:
            qparams = choose_qparams(W, hessian if len(chunks) == 1 else None)
            qvalues = np.empty(W.shape, qparams.scheme.storage)
        for rows in row_strips(W, GPTQ_STRIP_ELEMENTS * len(chunks)):
            strip_qparams = qparams.rows(rows).expand_blocks(chunk)
            qvalues[:, rows, chunk] = hessian.round(_columns(W[:, rows], chunk), strip_qparams)
        if regresses and chunk is not chunks[-1]:
            Q = qparams.expand_blocks(chunk).dequantize(qvalues[..., chunk])
            residual -= parallel.matmul(X_chunk, (Q - float_W[..., chunk]).mT)
        del X_chunk, hessian
    return result(qparams, limit_pairs(qvalues) if qparams.scheme.paired else qvalues)


def _chunks(energy: np.ndarray, taps: int) -> list[Chunk]:
    """Split the inputs by channel, with the channels of most energy in the first chunk."""
    inputs = energy.shape[1]
    is_large_conv = taps > 1 and inputs > MAX_UNSPLIT_CONV_INPUTS
    count = max(-(-inputs // MAX_CHUNK_INPUTS), 2 if is_large_conv else 1)
    if count == 1:
        return [slice(None)]
    order = np.argsort(-energy.reshape(-1, inputs // taps).sum(0), kind="stable")
    by_channel = np.arange(inputs).reshape(taps, -1).T[order].reshape(-1)
    return [np.sort(chunk) for chunk in np.array_split(by_channel, count)]


def _columns(stack: np.ndarray, chunk: Chunk) -> np.ndarray:
    """`stack[..., chunk]`, but in row-major order, which indexing by an array does not give."""
    return stack[..., chunk] if isinstance(chunk, slice) else stack.take(chunk, 2)


def _residual(Y: np.ndarray, X: np.ndarray, W: np.ndarray, clamp: Clamp | None) -> np.ndarray:
    """Y - X W^T, or what remains of that error after the Relu or Clip that follows the layer.

    A Relu can zero most outputs. Fitting errors that it discards would harm the outputs it keeps.
    """
    residual = np.empty(Y.shape, np.float32)

    def fill(strip: slice) -> None:
        error = Y[:, strip] - X[:, strip] @ W.mT
        if clamp:
            z, bounds = clamp.inputs[:, strip], (clamp.low, clamp.high)
            error = np.clip(z, *bounds) - np.clip(z - error, *bounds)
        residual[:, strip] = error

    parallel.in_strips(fill, X.shape[1], parallel.strip_width(X.shape[1]))
    return residual


def _position_weights(Y: np.ndarray) -> np.ndarray:
    """Each position's weight in the fit: 1, or less for an outlier.

    Transformers give a few tokens huge values, which the next normalization scales down again.
    Unweighted, those tokens' errors would decide the fit for all the others.
    """
    power = np.einsum("gno,gno->n", Y, Y)
    limit = MAX_POSITION_POWER * np.median(power)
    return np.asarray(limit / np.maximum(power, limit) if limit else np.ones_like(power))


def _centre_and_weigh(
    array: np.ndarray, weights: np.ndarray, centre: bool
) -> tuple[np.ndarray, np.ndarray]:
    """In place, subtract the weighted mean if `centre`, and multiply each row by sqrt(weight).

    Returns that mean, and each column's sum of squares afterwards.
    """
    strips, shares = row_strips(array, WEIGHTING_STRIP_ELEMENTS), weights / weights.sum()
    mean = np.sum(parallel.each(lambda s: shares[None, s] @ array[:, s], strips), 0)

    def process(strip: slice) -> np.ndarray:
        part, outliers = array[:, strip], np.flatnonzero(weights[strip] < 1)
        if centre:
            part -= mean
        part[:, outliers] *= np.sqrt(weights[strip][outliers, None])
        return np.asarray(np.einsum("gni,gni->gi", part, part))

    return mean, np.sum(parallel.each(process, strips), 0)
