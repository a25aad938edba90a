"""Refine a plan's layers one after another, in running order.

Each layer is fitted to map its inputs X in the quantized model to its outputs Y in the float model.
So it also cancels part of the earlier layers' errors.

Row n of X and of Y must be the same token or pixel. After a node such as TopK, the two models may
order their rows differently, and a layer there is called unpaired. Its Y is computed from X with
the float weights, so it corrects only its own rounding.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import TARGETS, arithmetic_for
from ptqflow.backends.writer.activations import quantize_activations
from ptqflow.backends.writer.constants import write_constants
from ptqflow.backends.writer.layers import LayerWriter
from ptqflow.backends.writer.write import working_copy
from ptqflow.core.plan import FLOAT_ARITHMETIC, LayerWeights, Plan
from ptqflow.core.quant_params import QuantParams, dynamic_qparams
from ptqflow.graph import edit, patches
from ptqflow.graph.decisions import downstream_of_decisions, upstream_of_lengths
from ptqflow.graph.front_end import front_end_nodes
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.quantizer.fitting.weights import WeightFitter
from ptqflow.quantizer.refinement.references import References
from ptqflow.quantizer.refinement.solve import Techniques, solve_layer
from ptqflow.runtime.draws import pin_draws
from ptqflow.runtime.stepper import Stepper, StoredTensor
from ptqflow.utils.parallel import each, matmul, single_threaded_blas
from ptqflow.utils.progress import progress

# Batches are read in threads only above this mean size. On smaller ones, threads are slower.
MIN_THREADED_ELEMENTS = 100_000


def refine(
    model: ir.Model,
    plan: Plan,
    references: References,
    techniques: Techniques,
    importances: dict[str, np.ndarray],
) -> Plan:
    """`importances` may have a weight for each recorded position of a layer (`importance.py`)."""
    work = working_copy(model, plan)
    layers = [layer for layer in layers_of(work.graph) if layer.name in plan.layers]
    # Compute these first, because writing the plan into the graph rewires each layer.
    front_end = front_end_nodes(work.graph)
    allowed = {layer.name: _allowed(techniques, layer, plan, front_end) for layer in layers}
    fitters = {layer.name: WeightFitter.like(plan, layer, TARGETS[plan.target]) for layer in layers}
    after_decisions = unpaired_values(work.graph, plan)
    unpaired = {layer.name for layer in layers if layer.input in after_decisions}
    write_constants(work, plan)
    quantize_activations(work, plan)
    pin_draws(work)
    writer = LayerWriter(work, plan)
    stepper = Stepper(work, references.samples, arithmetic_for(plan.target))

    def refined(layer: Layer) -> LayerWeights:
        nearest, fit_qparams = plan.layers[layer.name], fitters[layer.name]
        input_qparams = fit_qparams.input_qparams
        keeps_nearest = plan.precision(layer.node) == "weights16" or layer.name in plan.shared
        if keeps_nearest or not layer.is_plain or layer.input.const_value is not None:
            return nearest
        # Read the integers that enter the DequantizeLinear. The stepper cannot store float8, so
        # for that type read the floats that enter the QuantizeLinear.
        source = edit.operand(edit.producer(layer.input)) if input_qparams else layer.input
        if input_qparams and not input_qparams.scheme.is_uniform:
            source = edit.operand(edit.producer(source))
        dynamic = plan.precision(layer.node) == "dynamic" and not plan.token_ranges
        tensor = stepper.advance_to(source)
        by_shape = {s: patches.count_input_positions(layer, s) for s in set(tensor.shapes)}
        counts = references.without_padding(layer, [by_shape[shape] for shape in tensor.shapes])
        positions = [references.choose_positions(layer, *entry) for entry in enumerate(counts)]
        X = _input_rows(layer, tensor, positions, input_qparams, dynamic)
        if X.shape[1] < 2 or not np.isfinite(X).all():
            return nearest
        W, bias, enabled = layer.matrix(), layer.bias(), allowed[layer.name]
        if not fit_qparams.scheme.is_uniform:  # Clipping does not make float8 more precise.
            enabled = replace(enabled, range_search=False)
        # The rows are unpaired too if quantization has changed a tensor's length.
        if layer.name in unpaired or counts != references.counts[layer.name]:
            Y, clamp, importance = matmul(X, W.mT), None, None
            Y = Y if bias is None else Y + bias.reshape(layer.groups, 1, -1)
            enabled = replace(enabled, regression=False)
        else:
            Y, clamp = references.outputs(layer)
            importance = importances.get(layer.name)
        return solve_layer(W, bias, X, Y, fit_qparams, enabled, clamp, layer.taps, importance)

    results = {}
    with single_threaded_blas():
        for layer in progress(layers, "Refining"):
            results[layer.name] = refined(layer)
            writer.write(layer, results[layer.name])
    return replace(plan, layers=plan.layers | results)


def unpaired_values(graph: ir.Graph, plan: Plan) -> set[ir.Value]:
    """Find the tensors after each discrete choice, such as TopK, that quantization may flip."""
    before_length = upstream_of_lengths(graph)

    def adds_error(node: ir.Node) -> bool:
        # Weight-only layers are harmless before a predicted length, such as a phoneme's duration:
        # the solver chooses them there only if the length stays the same.
        harmless = FLOAT_ARITHMETIC if node in before_length else ("float",)
        return plan.precision(node) not in harmless

    return downstream_of_decisions(graph, adds_error)


def _allowed(
    techniques: Techniques, layer: Layer, plan: Plan, front_end: set[ir.Node]
) -> Techniques:
    if layer.node in front_end and plan.precision(layer.node) == "weights":
        # A bias that suits the samples' level would swamp a quieter signal. GPTQ could give a mel
        # filter a negative weight, and the Log behind it a negative energy.
        may_move = not layer.shares_weight and bool(layer.matrix().min() < 0)
        return Techniques(False, may_move, may_move and techniques.gptq, False)
    # A MatMul with no Add after it has no bias to correct.
    bias_correction = techniques.bias_correction and layer.bias_port is not None
    if layer.shares_weight:  # To be stored once, the weight must round alike in every layer.
        return Techniques(False, False, False, bias_correction)
    # Regression would change weights that double as an embedding table, and so the embeddings.
    regression = techniques.regression and layer.name not in plan.ties.values()
    return replace(techniques, regression=regression, bias_correction=bias_correction)


def _input_rows(
    layer: Layer,
    tensor: StoredTensor,
    positions: list[np.ndarray],
    qparams: QuantParams | None,
    dynamic: bool,
) -> np.ndarray:
    """Return X as (groups, positions, inputs), fake-quantized. Non-finite batches become NaN."""
    ends = np.cumsum([0, *map(len, positions)])
    rows = np.empty((layer.groups, ends[-1], layer.fan_in), np.float32)
    is_integer = qparams is not None and np.dtype(tensor.slots[0].dtype) != np.float32
    gathered = np.empty(rows.shape, tensor.slots[0].dtype) if is_integer else rows
    padding = int(qparams.zero_point) if qparams is not None and is_integer else 0
    gather = patches.RowReader(layer, padding)

    def read(index: int) -> None:
        x, span = tensor[index], slice(ends[index], ends[index + 1])
        if not is_integer and not np.isfinite(x).all():
            rows[:, span] = np.nan
            return
        part = gather(x, positions[index])
        rounding = dynamic_qparams(x) if dynamic else qparams
        gathered[:, span] = part if is_integer or rounding is None else rounding.fake_quantize(part)

    for_all = each if rows.size > MIN_THREADED_ELEMENTS * len(positions) else map
    list(for_all(read, (n for n, chosen in enumerate(positions) if len(chosen))))
    if qparams is not None and is_integer:
        np.subtract(gathered, np.float32(padding), out=rows)
        rows *= qparams.scale
    return rows
