"""Choose the scales and zero points of a layer's weights, or of a large constant."""

import dataclasses

import numpy as np

from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import LayerWeights, Plan, Precision
from ptqflow.core.quant_params import QuantParams, Scheme, block_lengths, reduce_blocks
from ptqflow.graph.constants import Constant
from ptqflow.graph.layer import Layer

# The bias may fill half of the int32 accumulator. The products get the other half.
MAX_QUANTIZED_BIAS = 2**30
INT16_WEIGHTS = Scheme("int16", symmetric=True)


@dataclasses.dataclass(frozen=True)
class WeightFitter:
    """Fits a layer's weight scales. Refinement calls it again whenever the weights change."""

    layer: Layer
    target: Target
    scheme: Scheme
    per_channel: bool
    blocks: tuple[int, ...] | None
    # Both are None unless the layer is statically quantized.
    input_qparams: QuantParams | None = None
    output_qparams: QuantParams | None = None

    @classmethod
    def like(cls, plan: Plan, layer: Layer, target: Target) -> "WeightFitter":
        """Return the fitter that gave `layer` its weights in `plan`."""
        qparams = plan.layers[layer.name].qparams
        around = (plan.qparams_at(layer.node, value) for value in (layer.input, layer.output))
        return cls(layer, target, qparams.scheme, qparams.scale.size > 1, qparams.blocks, *around)

    def nearest(self) -> LayerWeights:
        """Quantize the layer's weights over their full range, rounding to nearest."""
        matrix, bias = self.layer.matrix(), self.layer.bias()
        qparams = self(matrix, bias)
        return LayerWeights(qparams, qparams.quantize(matrix), bias)

    def min_scale(self, bias: np.ndarray | None) -> np.ndarray:
        """Return the smallest scale of each channel at which its bias still fits int32."""
        if bias is None or self.input_qparams is None:
            return np.zeros((1, 1, 1))
        step = float(self.input_qparams.scale) * MAX_QUANTIZED_BIAS
        # A ConvTranspose's groups share their scales, so a scale may serve several biases.
        peaks = np.abs(bias).reshape(-1, self.layer.channels).max(0)
        return np.asarray(peaks.reshape(self.layer.groups, -1, 1) / step)

    def __call__(
        self, matrix: np.ndarray, bias: np.ndarray | None, fraction: np.ndarray | float = 1.0
    ) -> QuantParams:
        """Fit parameters that cover `fraction` of the weights' range."""
        low, high = _ranges(matrix, self.scheme, self.blocks)
        qparams = self._fit(low * fraction, high * fraction, self.min_scale(bias))
        if self.input_qparams is None or self.output_qparams is None:
            return qparams
        return self.target.backend.adjust_weights(qparams, self.input_qparams, self.output_qparams)

    def _fit(self, low: np.ndarray, high: np.ndarray, min_scale: np.ndarray) -> QuantParams:
        scheme = self.scheme
        if self.blocks:
            return dataclasses.replace(scheme.fit(low, high), blocks=self.blocks)
        per_tensor = scheme.fit(low.min(), high.max(), min_scale.max())
        if not self.per_channel:
            return per_tensor
        if scheme.symmetric or not self.layer.is_conv:
            return scheme.fit(low, high, min_scale)
        # ONNX Runtime's integer Conv takes one zero point for all channels. So take the per-tensor
        # zero point, and fit each channel's scale to the integer levels below and above it.
        qmin, qmax = scheme.limits
        below = np.clip(int(per_tensor.zero_point) - qmin, 1, qmax - qmin - 1)
        above = qmax - qmin - below
        scale = np.maximum(np.maximum(-low / below, high / above), min_scale)
        fitted = scheme.fit(-scale * below, scale * above)
        return QuantParams(scheme, fitted.scale, np.full(low.shape, qmin + below, scheme.storage))


def weight_fitter(
    layer: Layer,
    precision: Precision,
    target: Target,
    options: QuantizeOptions,
    input_qparams: QuantParams | None,
    output_qparams: QuantParams | None = None,
) -> WeightFitter:
    if precision == "weights16":
        return WeightFitter(layer, target, INT16_WEIGHTS, per_channel=True, blocks=None)
    blocks = layer.blocks(options.block)
    if blocks is None and options.has_narrow_weights:
        options = dataclasses.replace(options, weight_dtype="int8")
    has_8bit_input = input_qparams is not None and input_qparams.scheme.bits == 8
    can_saturate = precision == "dynamic" or (has_8bit_input and not layer.is_depthwise)
    # A dynamic Conv's kernel pairs neighbouring pixels, not channels.
    is_dynamic_conv = precision == "dynamic" and layer.is_conv
    has_pairs = layer.is_plain and not is_dynamic_conv and layer.fan_in // layer.taps % 2 == 0
    scheme = target.weight_scheme(options, can_saturate, has_pairs and not blocks)
    scheme = _for_blocks(scheme, target) if blocks else scheme
    per_channel = options.per_channel and target.capabilities.per_channel
    return WeightFitter(layer, target, scheme, per_channel, blocks, input_qparams, output_qparams)


def fit_constant(
    constant: Constant, precision: Precision, target: Target, options: QuantizeOptions
) -> LayerWeights:
    if precision == "dynamic":
        scheme = target.weight_scheme(options, can_saturate=True)
        return quantize_symmetric(constant.matrix(), scheme, options.per_channel, blocks=None)
    blocks = table_blocks(constant, options.block)
    if blocks is None:
        options = dataclasses.replace(options, weight_dtype="int8")
    scheme = target.weight_scheme(options, can_saturate=False)
    scheme = _for_blocks(scheme, target) if blocks else scheme
    return quantize_symmetric(constant.matrix(), scheme, per_row=True, blocks=blocks)


def _for_blocks(scheme: Scheme, target: Target) -> Scheme:
    """ONNX Runtime takes negative scales, and converts float16 ones at load. Others may not."""
    if not target.capabilities.has_block_kernel or not scheme.is_uniform:
        return scheme
    is_signed = scheme.symmetric and scheme.bits < 8
    return dataclasses.replace(scheme, float16_scales=True, signed_scales=is_signed)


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
    """Quantize a constant symmetrically. All rows then share a zero point, as LSTM kernels need."""
    low, high = _ranges(matrix, scheme, blocks)
    peak = np.maximum(-low, high)
    if not per_row and not blocks:
        peak = peak.max(1, keepdims=True)
    scale = (scheme.fit(low, high) if scheme.signed_scales else scheme.fit(-peak, peak)).scale
    zero_point = np.full(scale.shape, scheme.middle, scheme.storage)
    qparams = QuantParams(scheme, scale, zero_point, blocks)
    return LayerWeights(qparams, qparams.quantize(matrix), None)


def _ranges(
    matrix: np.ndarray, scheme: Scheme, blocks: tuple[int, ...] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of each block, or else of each row."""
    if blocks:
        return reduce_blocks(np.minimum, matrix, blocks), reduce_blocks(np.maximum, matrix, blocks)
    return scheme.row_ranges(matrix)
