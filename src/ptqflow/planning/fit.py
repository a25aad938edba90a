"""Put numbers to a placement: activation grids, and weights rounded to the nearest code."""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.numerics.grid import Grid, Scheme
from ptqflow.planning.grids import fit_grids
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import LayerWeights, Placement, Plan
from ptqflow.planning.targets import Target

# An int32 bias leaves half of the accumulator to the products.
LARGEST_BIAS_CODE = 2**30


def fit(
    model: ir.Model,
    placement: Placement,
    statistics: Statistics,
    target: Target,
    options: QuantizeOptions,
) -> Plan:
    scheme = target.activation_scheme(options)
    grids = fit_grids(model.graph, placement, statistics, scheme, options)
    plan = Plan(target.name, placement, grids, {})
    for layer in layers_of(model.graph):
        precision = placement[layer.name].precision
        if precision == "float":
            continue
        matrix, bias = layer.matrix(), layer.bias()
        weights = target.weight_scheme(layer, options, in_kernel=precision != "weights")
        grid = weight_grid(
            layer, weights, options.per_channel, plan.input_grid(layer), matrix, bias
        )
        plan.layers[layer.name] = LayerWeights(grid, grid.quantize(matrix), bias)
    return plan


def weight_grid(
    layer: Layer,
    scheme: Scheme,
    per_channel: bool,
    input_grid: Grid | None,
    matrix: np.ndarray,
    bias: np.ndarray | None,
    fraction: np.ndarray | float = 1.0,
) -> Grid:
    """A grid over `fraction` of the weights' range, coarse enough for the bias to fit int32."""
    low, high = matrix.min(2, keepdims=True) * fraction, matrix.max(2, keepdims=True) * fraction
    least = np.zeros(low.shape)
    if bias is not None and input_grid is not None:
        least = np.abs(bias).reshape(low.shape) / (float(input_grid.scale) * LARGEST_BIAS_CODE)
    whole = scheme.fit(low.min(), high.max(), least.max())
    if not per_channel:
        return whole
    if scheme.symmetric or not layer.is_conv:
        return scheme.fit(low, high, least)
    # ONNX Runtime's integer Conv takes one zero point for all channels.
    first, last = scheme.limits
    below = np.clip(int(whole.zero_point) - first, 1, last - first - 1)
    scale = np.maximum(np.maximum(-low / below, high / (last - first - below)), least)
    fitted = scheme.fit(-scale * below, scale * (last - first - below))
    return Grid(scheme, fitted.scale, np.full(low.shape, first + below, scheme.dtype))
