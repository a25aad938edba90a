"""Refine a plan's layers one after another, in running order.

Each layer is fitted on the inputs X that the quantized layers before it really give, against the
float model's outputs Y. So it also cancels part of those layers' errors. That needs row n of X and
of Y to be the same token or pixel. After a decision such as TopK the rows may be unpaired, so there
Y is the float layer's output on X, and the layer corrects only its own rounding.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import TARGETS, arithmetic_for
from ptqflow.backends.writer.activations import quantize_activations
from ptqflow.backends.writer.constants import write_constants
from ptqflow.backends.writer.layers import LayerWriter
from ptqflow.backends.writer.opset import working_copy
from ptqflow.core.plan import FLOAT_ARITHMETIC, LayerWeights, Plan
from ptqflow.graph import edit, patches
from ptqflow.graph.decisions import downstream_of_decisions, upstream_of_lengths
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.quantizer.fitting.weights import WeightFitter
from ptqflow.quantizer.refinement.references import References
from ptqflow.quantizer.refinement.rows import float_outputs, input_rows
from ptqflow.quantizer.refinement.solve import Techniques, solve_layer
from ptqflow.runtime.draws import pin_draws
from ptqflow.runtime.stepper import Stepper
from ptqflow.utils.parallel import single_threaded_blas
from ptqflow.utils.progress import progress


def refine(model: ir.Model, plan: Plan, references: References, techniques: Techniques) -> Plan:
    work = working_copy(model, plan)
    layers = [layer for layer in layers_of(work.graph) if layer.name in plan.layers]
    # Compute these first, because writing the plan into the graph rewires each layer.
    allowed = {layer.name: _allowed(techniques, layer, plan) for layer in layers}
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
        # Read from before the DequantizeLinear. The stepper cannot store float8, so for that type
        # read from before the QuantizeLinear too.
        source = edit.operand(edit.producer(layer.input)) if input_qparams else layer.input
        if input_qparams and not input_qparams.scheme.is_uniform:
            source = edit.operand(edit.producer(source))
        dynamic = plan.assignment[layer.name].precision == "dynamic"
        tensor = stepper.advance_to(source)
        by_shape = {s: patches.count_input_positions(layer, s) for s in set(tensor.shapes)}
        counts = references.without_padding(layer, [by_shape[shape] for shape in tensor.shapes])
        positions = [references.choose_positions(layer, *entry) for entry in enumerate(counts)]
        X = input_rows(layer, tensor, positions, input_qparams, dynamic)
        if X.shape[1] < 2 or not np.isfinite(X).all():
            return nearest
        steps = allowed[layer.name]
        if not fit_qparams.scheme.is_uniform:  # Clipping gains float8 no precision.
            steps = dataclasses.replace(steps, range_search=False)
        # The rows are unpaired too if quantization has changed a tensor's length.
        if layer.name in unpaired or counts != references.counts(layer):
            Y, clamp = float_outputs(layer, X), None
            steps = dataclasses.replace(steps, regression=False)
        else:
            Y, clamp = references.outputs(layer)
        W, bias = layer.matrix(), layer.bias()
        return solve_layer(W, bias, X, Y, fit_qparams, steps, clamp, layer.taps)

    results = {}
    with single_threaded_blas():
        for layer in progress(layers, "Refining"):
            results[layer.name] = refined(layer)
            writer.write(layer, results[layer.name])
    return dataclasses.replace(plan, layers=plan.layers | results)


def unpaired_values(graph: ir.Graph, plan: Plan) -> set[ir.Value]:
    """The tensors downstream of a decision, such as TopK, that this plan's errors may change."""
    before_length = upstream_of_lengths(graph)

    def adds_error(node: ir.Node) -> bool:
        # Before a predicted length, the solver quantizes weights only if the length stays the same.
        harmless = FLOAT_ARITHMETIC if node in before_length else ("float",)
        return plan.precision(node) not in harmless

    return downstream_of_decisions(graph, adds_error)


def _allowed(techniques: Techniques, layer: Layer, plan: Plan) -> Techniques:
    # A MatMul with no Add after it has no bias to correct.
    bias_correction = techniques.bias_correction and layer.bias_port is not None
    if layer.shares_weight:  # To be stored once, the weight must round alike in every layer.
        return Techniques(False, False, False, bias_correction)
    # Weights that are tied to an embedding table are the embeddings too, so they must not move.
    regression = techniques.regression and layer.name not in plan.ties.values()
    return dataclasses.replace(techniques, regression=regression, bias_correction=bias_correction)
