"""Choose the scales and zero points of one layer's weights."""

import dataclasses

import numpy as np

from ptqflow.backends.schemes import weight_scheme
from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import LayerWeights, Plan, Precision
from ptqflow.core.quant_params import QuantParams, Scheme, reduce_blocks
from ptqflow.graph.layer import Layer

# The bias may fill half of the int32 accumulator. The products get the other half.
MAX_QUANTIZED_BIAS = 2**30
INT16_WEIGHTS = Scheme("int16", symmetric=True)


@dataclasses.dataclass(frozen=True)
class WeightFitter:
    """Fits parameters of one scheme and granularity. Refinement calls it as the weights change."""

    layer: Layer
    scheme: Scheme
    per_channel: bool
    blocks: tuple[int, ...] | None
    # Both are None unless the layer is statically quantized.
    input_qparams: QuantParams | None
    target: Target
    output_qparams: QuantParams | None = None

    @classmethod
    def like(cls, plan: Plan, layer: Layer, target: Target) -> "WeightFitter":
        """Return the fitter that gave `layer` its weights in `plan`."""
        qparams = plan.layers[layer.name].qparams
        return cls(
            layer,
            qparams.scheme,
            per_channel=qparams.scale.size > 1,
            blocks=qparams.blocks,
            input_qparams=plan.qparams_at(layer.node, layer.input),
            target=target,
            output_qparams=plan.qparams_at(layer.node, layer.output),
        )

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
        return np.asarray(np.abs(bias).reshape(self.layer.groups, -1, 1) / step)

    def __call__(
        self, matrix: np.ndarray, bias: np.ndarray | None, fraction: np.ndarray | float = 1.0
    ) -> QuantParams:
        """Fit parameters that cover `fraction` of the weights' range."""
        qparams = self._fit(matrix, bias, fraction)
        if self.input_qparams is None or self.output_qparams is None:
            return qparams
        backend = self.target.backend
        return backend.adjust_weight_qparams(qparams, self.input_qparams, self.output_qparams)

    def _fit(
        self, matrix: np.ndarray, bias: np.ndarray | None, fraction: np.ndarray | float
    ) -> QuantParams:
        scheme = self.scheme
        if self.blocks:
            low, high = (reduce_blocks(f, matrix, self.blocks) for f in (np.minimum, np.maximum))
            qparams = scheme.fit(low * fraction, high * fraction)
            return dataclasses.replace(qparams, blocks=self.blocks)
        low, high = matrix.min(2, keepdims=True) * fraction, matrix.max(2, keepdims=True) * fraction
        min_scale = self.min_scale(bias)
        per_tensor = scheme.fit(low.min(), high.max(), min_scale.max())
        if not self.per_channel:
            return per_tensor
        if scheme.symmetric or not self.layer.is_conv:
            return scheme.fit(low, high, min_scale)
        # ONNX Runtime's integer Conv takes one zero point for all channels. Use the whole
        # tensor's, and count the steps below and above it.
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
        return WeightFitter(layer, INT16_WEIGHTS, True, None, None, target)
    blocks = layer.blocks(options.block)
    if blocks is None and options.has_narrow_weights:
        options = dataclasses.replace(options, weight_dtype="int8")
    has_8bit_input = input_qparams is not None and input_qparams.scheme.bits == 8
    can_saturate = precision == "dynamic" or (has_8bit_input and not layer.is_depthwise)
    scheme = weight_scheme(target, options, can_saturate)
    per_channel = options.per_channel and target.capabilities.per_channel
    return WeightFitter(layer, scheme, per_channel, blocks, input_qparams, target, output_qparams)
