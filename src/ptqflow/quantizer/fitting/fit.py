"""Put numbers to a placement: activation grids, and weights rounded to the nearest code."""

import dataclasses

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.backends.writer.blocks import fits_block_kernel
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import QUANTIZED, Assignment, LayerWeights, Plan, Precision
from ptqflow.core.quant_params import QuantParams, Scheme, reduce_blocks
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.ties import tied_layers
from ptqflow.quantizer.assignment.bits import (
    Bits,
    default_bits,
    uses_block_kernels,
    with_bits,
)
from ptqflow.quantizer.assignment.constants import fit_constant
from ptqflow.quantizer.fitting.activations import fit_activations

# An int32 bias leaves half of the accumulator to the products.
MAX_QUANTIZED_BIAS = 2**30
WIDE_WEIGHTS = Scheme("int16", symmetric=True)


@dataclasses.dataclass(frozen=True)
class WeightFitter:
    """Makes grids of one kind for one layer's matrix."""

    layer: Layer
    scheme: Scheme
    per_channel: bool
    blocks: tuple[int, ...] | None
    input_qparams: QuantParams | None
    target: Target
    output_qparams: QuantParams | None = None

    @classmethod
    def like(cls, plan: Plan, layer: Layer, target: Target) -> "WeightFitter":
        qparams, around = (
            plan.layers[layer.name].qparams,
            (plan.qparams_at(layer.node, layer.input), target),
        )
        form = qparams.scheme, qparams.scale.size > 1, qparams.blocks
        return cls(layer, *form, *around, plan.qparams_at(layer.node, layer.output))

    def nearest(self) -> LayerWeights:
        matrix, bias = self.layer.matrix(), self.layer.bias()
        qparams = self(matrix, bias)
        return LayerWeights(qparams, qparams.quantize(matrix), bias)

    def min_scale(self, bias: np.ndarray | None) -> np.ndarray:
        if bias is None or self.input_qparams is None:
            return np.zeros((1, 1, 1))
        step = float(self.input_qparams.scale) * MAX_QUANTIZED_BIAS
        return np.asarray(np.abs(bias).reshape(self.layer.groups, -1, 1) / step)

    def __call__(
        self, matrix: np.ndarray, bias: np.ndarray | None, fraction: np.ndarray | float = 1.0
    ) -> QuantParams:
        """A grid over `fraction` of the weights' range, coarse enough for the bias to fit int32."""
        qparams = self._fit(matrix, bias, fraction)
        if self.input_qparams is None or self.output_qparams is None:
            return qparams
        return self.target.adjust_weight_qparams(qparams, self.input_qparams, self.output_qparams)

    def _fit(
        self, matrix: np.ndarray, bias: np.ndarray | None, fraction: np.ndarray | float
    ) -> QuantParams:
        scheme = self.scheme
        if self.blocks:
            low, high = (reduce_blocks(f, matrix, self.blocks) for f in (np.minimum, np.maximum))
            qparams = scheme.fit(low * fraction, high * fraction)
            return dataclasses.replace(qparams, blocks=self.blocks)
        low, high = matrix.min(2, keepdims=True) * fraction, matrix.max(2, keepdims=True) * fraction
        least = self.min_scale(bias)
        whole = scheme.fit(low.min(), high.max(), least.max())
        if not self.per_channel:
            return whole
        if scheme.symmetric or not self.layer.is_conv:
            return scheme.fit(low, high, least)
        # ONNX Runtime's integer Conv takes one zero point for all channels.
        first, last = scheme.limits
        below = np.clip(int(whole.zero_point) - first, 1, last - first - 1)
        scale = np.maximum(np.maximum(-low / below, high / (last - first - below)), least)
        fitted = scheme.fit(-scale * below, scale * (last - first - below))
        return QuantParams(scheme, fitted.scale, np.full(low.shape, first + below, scheme.storage))


def fit(
    model: ir.Model,
    assignment: Assignment,
    statistics: Statistics,
    target: Target,
    options: QuantizeOptions,
    budgeted: Bits | None = None,
) -> Plan:
    graph, node_settings = model.graph, NodeSettings(model.graph, options)
    tensor_qparams = fit_activations(graph, assignment, statistics, target, node_settings)
    wide = fit_activations(graph, assignment, statistics, target, node_settings, "integer16")
    in_blocks = uses_block_kernels(graph, target, options)
    plan = Plan(
        target.name,
        assignment,
        tensor_qparams,
        {},
        options.format,
        tensor_qparams16=wide,
        block_kernels=in_blocks,
    )
    ties = tied_layers(graph) if target.stores_constants else {}
    bits = {**default_bits(graph, ties, node_settings), **(budgeted or {})}

    def options_of(node: ir.Node) -> QuantizeOptions:
        return with_bits(node_settings.options(node), bits.get(edit.name(node)))

    for layer in layers_of(graph):
        if (precision := assignment[layer.name].precision) in QUANTIZED:
            own = options_of(layer.node)
            fitter = weight_fitter(
                layer, precision, plan.qparams_at(layer.node, layer.input), target, own
            )
            fitter = dataclasses.replace(
                fitter, output_qparams=plan.qparams_at(layer.node, layer.output)
            )
            plan.layers[layer.name] = fitter.nearest()
    for node, constants in constants_of(graph).items():
        if node in ties and _can_share(node, ties[node], plan):
            plan.ties[edit.name(node)] = ties[node].name
        elif (precision := plan.precision(node)) in ("weights", "dynamic"):
            own = options_of(node)
            plan.layers.update({c.name: fit_constant(c, precision, target, own) for c in constants})
    return plan


def _can_share(lookup: ir.Node, layer: Layer, plan: Plan) -> bool:
    """Whether a tied table can be read from what the layer stores."""
    if (weights := plan.layers.get(layer.name)) is None:
        return plan.precision(lookup) == plan.precision(layer.node) == "float"
    is_packed = plan.block_kernels and fits_block_kernel(layer, weights.qparams)
    return plan.precision(lookup) == "weights" and (is_packed or not weights.qparams.blocks)


def weight_fitter(
    layer: Layer,
    precision: Precision,
    input_qparams: QuantParams | None,
    target: Target,
    options: QuantizeOptions,
) -> WeightFitter:
    if precision == "weights16":
        return WeightFitter(layer, WIDE_WEIGHTS, True, None, None, target)
    blocks = layer.blocks(options.block)
    if blocks is None and options.has_narrow_weights:
        options = dataclasses.replace(options, weight_dtype="int8")
    can_saturate = precision == "dynamic" or bool(
        input_qparams and input_qparams.scheme.bits == 8 and not layer.is_depthwise
    )
    per_channel = options.per_channel and target.per_channel
    scheme = target.weight_scheme(options, can_saturate)
    return WeightFitter(layer, scheme, per_channel, blocks, input_qparams, target)
