"""Each weighted layer's precision, before its neighbours are known.

1. A layer that reads or gives NaN or infinity stays float.
2. A layer with no integer kernel stores 8-bit weights.
3. An integer Conv must round its output. One that ends the model computes in float instead, when
   that is cheap or one grid would crush its output.
4. A MatMul or Gemm measures its input in each run, when that is clearly finer than a fixed grid.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.numerics.ranges import BYTE, choose_range, expected_error
from ptqflow.numerics.statistics import TensorStatistics
from ptqflow.planning.costs import ELEMENT_PASS, Costs
from ptqflow.planning.noise import spare_noisy_layers
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Decision, Placement

# The share of the float model's time that output layers may cost by computing in float.
HEAD_BUDGET = 0.03
DYNAMIC_GAIN_DB = 1.0


def place_layers(
    graph: ir.Graph, layers: list[Layer], options: QuantizeOptions, statistics: Statistics | None
) -> Placement:
    placement = {layer.name: _place(layer, options, statistics) for layer in layers}
    if options.mode == "dynamic":
        return placement
    if statistics and options.mode == "auto":
        placement |= spare_noisy_layers(layers, placement, statistics)
    costs, feeding = Costs(statistics), _feeding_a_layer(graph)
    heads = [
        layer
        for layer in layers
        if layer.is_conv
        and layer.output not in feeding
        and placement[layer.name].precision == "integer"
    ]
    extra = sum(costs.saving(h) + h.channels * h.fan_in * ELEMENT_PASS for h in heads)
    cheap = extra <= HEAD_BUDGET * sum(map(costs.in_float, layers))
    for head in heads:
        seen = (statistics or {}).get(edit.name(roles.after_clamp(head.output)))
        if seen and _is_crushed(seen):
            placement[head.name] = Decision("weights", "one grid would crush this output layer")
        elif cheap:
            placement[head.name] = Decision("weights", "an output layer that is cheap in float")
    return placement


def _place(layer: Layer, options: QuantizeOptions, statistics: Statistics | None) -> Decision:
    bias = layer.bias()
    if not np.isfinite(layer.matrix()).all() or (bias is not None and not np.isfinite(bias).all()):
        return Decision("float", "its weights hold NaN or infinity")
    seen = [(statistics or {}).get(edit.name(value)) for value in (layer.input, layer.output)]
    if any(entry and entry.non_finite for entry in seen):
        return Decision("float", "NaN or infinity passes through it")
    if not layer.is_plain or layer.input.const_value is not None:
        return Decision("weights", f"no integer kernel for this {layer.node.op_type}")
    if options.mode == "dynamic":
        if layer.is_conv:
            return Decision("weights", "quantize.mode is dynamic, and a Conv needs fixed grids")
        return Decision("dynamic", "quantize.mode is dynamic")
    if options.mode == "auto" and not layer.is_conv and seen[0]:
        gain = _dynamic_gain_db(seen[0])
        if gain >= DYNAMIC_GAIN_DB:
            return Decision(
                "dynamic", f"a grid for each run is {gain:.1f} dB finer than a fixed one"
            )
    return Decision("integer", "has an integer kernel")


def _dynamic_gain_db(seen: TensorStatistics) -> float:
    if not seen.sum_of_squared_spans:
        return 0.0
    low, high = map(np.asarray, choose_range(seen, "mse", BYTE))
    fixed = expected_error(seen, BYTE, low, high)
    count = seen.histogram.counts.sum()
    span = np.sqrt(seen.sum_of_squared_spans / count)
    x, weights = seen.occupied()
    measured = weights @ np.minimum(x**2, (span / 255) ** 2 / 12)
    return float(10 * np.log10(max(fixed, 1e-300) / max(measured, 1e-300)))


def _is_crushed(seen: TensorStatistics) -> bool:
    """Whether a quarter of the values lie within one step of zero."""
    x, count = seen.occupied()
    step = BYTE.fit(seen.minimum, seen.maximum).scale
    return bool(count[np.abs(x) < step].sum() > count.sum() / 4)


def _feeding_a_layer(graph: ir.Graph) -> set[ir.Value]:
    feeding: set[ir.Value] = set()
    for node in reversed(graph):
        if edit.kind(node) in roles.MEASURING:
            continue
        if Layer.of(node) or any(value in feeding for value in node.outputs):
            feeding.update(edit.reads(node))
    return feeding
