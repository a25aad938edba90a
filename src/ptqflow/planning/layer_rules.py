"""Each weighted layer's precision, before its neighbours are known.

1. A layer that reads or gives NaN or infinity stays float.
2. A layer with no integer kernel stores 8-bit weights.
3. An integer Conv must round its output. One that ends the model computes in float instead, when
   one grid would crush its output. So does the patch embedding of a transformer.
4. In a model of mostly MatMul and Gemm, one measures its input in each run when that is clearly
   finer than a fixed grid, or as fine and faster.

Rules 3 and 4 are for ONNX Runtime's kernels, and leave alone what the user has fixed.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.numerics.ranges import BYTE, MATRIX_USE, choose_range, expected_error
from ptqflow.numerics.statistics import TensorStatistics
from ptqflow.planning.costs import ELEMENT_PASS, NEGLIGIBLE, Costs
from ptqflow.planning.noise import spare_noisy_layers
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Decision, Placement
from ptqflow.planning.selection import Selection
from ptqflow.planning.target import Target
from ptqflow.planning.thin import spare_thin_layers

DYNAMIC_GAIN_DB = 1.0
# Convs under this share of the time, such as a patch embedding, gain nothing that can be measured.
EMBEDDING_SHARE = 0.02


def place_layers(
    graph: ir.Graph,
    layers: list[Layer],
    target: Target,
    selection: Selection,
    statistics: Statistics | None,
) -> Placement:
    placement = {
        layer.name: _place(layer, target, selection.options(layer.node), statistics)
        for layer in layers
    }
    if not statistics or not target.uses_cpu_guards:
        return placement
    fixed = {x.name: placement[x.name] for x in layers if selection.is_fixed(x.node)}
    free = [layer for layer in layers if layer.name not in fixed]
    return _weigh(graph, free, placement, selection, statistics) | fixed


def _weigh(
    graph: ir.Graph,
    layers: list[Layer],
    placement: Placement,
    selection: Selection,
    statistics: Statistics,
) -> Placement:
    feeding, costs = _feeding_a_layer(graph), Costs(statistics)
    convolving = sum(costs.in_float(layer) for layer in layers if layer.channel_axis == 1)
    conv_share = convolving / max(sum(map(costs.in_float, layers)), 1)
    for layer in layers:
        if placement[layer.name].precision != "integer":
            continue
        options = selection.options(layer.node)
        # A convolutional model stays wholly static, the form that most runtimes and chips take.
        mixing = options.mode == "auto" and conv_share < 0.5
        same_scheme = options.activation_dtype != "int8" and not options.activation_symmetric
        if not layer.is_conv:
            if mixing and same_scheme and (why := _reason_for_dynamic(layer, statistics)):
                placement[layer.name] = Decision("dynamic", why)
        elif mixing and conv_share < EMBEDDING_SHARE:
            reason = "too little of the time to be worth rounding its output"
            placement[layer.name] = Decision("weights", reason)
        elif layer.output not in feeding and _is_crushed(statistics, layer):
            placement[layer.name] = Decision("weights", "one grid would crush this output")
    placement |= spare_noisy_layers(layers, placement, statistics)
    return placement | spare_thin_layers(layers, placement, costs)


def _place(
    layer: Layer, target: Target, options: QuantizeOptions, statistics: Statistics | None
) -> Decision:
    target.check_node(options)
    if options.mode == "float":
        return Decision("float", "its mode is float")
    bias = layer.bias()
    if not np.isfinite(layer.matrix()).all() or (bias is not None and not np.isfinite(bias).all()):
        return Decision("float", "its weights hold NaN or infinity")
    seen = [(statistics or {}).get(edit.name(value)) for value in (layer.input, layer.output)]
    if any(entry and entry.non_finite for entry in seen):
        return Decision("float", "NaN or infinity passes through it")
    if options.mode == "weights":
        whole = not options.block or layer.blocks(options.block)
        return Decision("weights", "its mode is weights" if whole else "8 bits: it fills no block")
    legal = target.layer_precisions(layer, options)
    if "integer" not in legal:
        return Decision("weights", f"no integer kernel for this {layer.node.op_type}")
    if options.mode == "dynamic":
        if "dynamic" not in legal:
            return Decision("weights", "a dynamic Conv is slow, and needs format qoperator")
        return Decision("dynamic", "quantize.mode is dynamic")
    return Decision("integer", "has an integer kernel")


def _reason_for_dynamic(layer: Layer, statistics: Statistics) -> str | None:
    gain = _dynamic_gain_db(statistics[edit.name(layer.input)])
    if gain >= DYNAMIC_GAIN_DB:
        return f"a grid for each run is {gain:.1f} dB finer than a fixed one"
    # Measuring is a pass over the input. A static MatMul's bias is one over the output.
    costs, sharers = Costs(statistics), map(Layer.of, layer.input.consumers())
    biased = sum(costs.size(x.output) for x in sharers if x and x.bias_add)
    if ELEMENT_PASS * (biased - costs.size(layer.input)) > NEGLIGIBLE and gain > -DYNAMIC_GAIN_DB:
        return "a grid for each run is as fine as a fixed one, and its kernel adds the bias"
    return None


def _dynamic_gain_db(seen: TensorStatistics) -> float:
    if not seen.sum_of_squared_spans:
        return 0.0
    low, high = map(np.asarray, choose_range(seen, "mse", BYTE, use=MATRIX_USE))
    fixed = float(expected_error(seen, BYTE, low, high, MATRIX_USE))
    count = seen.histogram.counts.sum()
    span = np.sqrt(seen.sum_of_squared_spans / count)
    x, weights = seen.occupied()
    measured = float(weights @ np.minimum(x**2, (span / 255) ** 2 / 12))
    return float(10 * np.log10(max(fixed, 1e-300) / max(measured, 1e-300)))


def _is_crushed(statistics: Statistics, layer: Layer) -> bool:
    """Whether a quarter of the values lie within one step of zero."""
    seen = statistics[edit.name(roles.after_clamp(layer.output))]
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
