"""Refine a plan's layers in running order.

Each layer is fitted on the inputs that the quantized layers before it really give, so it also
takes back what it can of their errors. That pairs its rows with the float model's. Downstream of a
decision such as TopK they may be other rows, so there a layer only takes back its own rounding.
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
from ptqflow.quantizer.refinement.rows import float_results, input_rows
from ptqflow.quantizer.refinement.solve import Techniques, solve_layer
from ptqflow.runtime.draws import pin_draws
from ptqflow.runtime.stepper import Stepper
from ptqflow.utils.parallel import single_threaded_blas
from ptqflow.utils.progress import progress


def refine(model: ir.Model, plan: Plan, references: References, techniques: Techniques) -> Plan:
    work = working_copy(model, plan)
    layers = [layer for layer in layers_of(work.graph) if layer.name in plan.layers]
    # Noted now, because writing the plan into the graph rewires each layer.
    allowed = {layer.name: _allowed(techniques, layer, plan) for layer in layers}
    fitters = {layer.name: WeightFitter.like(plan, layer, TARGETS[plan.target]) for layer in layers}
    changing = unpaired_values(work.graph, plan)
    unpaired = {layer.name for layer in layers if layer.input in changing}
    write_constants(work, plan)
    quantize_activations(work, plan)
    pin_draws(work)
    writer = LayerWriter(work, plan)
    stepper = Stepper(work, references.samples, arithmetic_for(plan.target))

    def refined(layer: Layer) -> LayerWeights:
        nearest, fit_qparams = plan.layers[layer.name], fitters[layer.name]
        input_qparams = fit_qparams.input_qparams
        is_done = plan.precision(layer.node) == "weights16" or layer.name in plan.shared
        if is_done or not layer.is_plain or layer.input.const_value is not None:
            return nearest
        source = edit.operand(edit.producer(layer.input)) if input_qparams else layer.input
        if input_qparams and not input_qparams.scheme.is_uniform:
            source = edit.operand(edit.producer(source))
        dynamic = plan.assignment[layer.name].precision == "dynamic"
        column = stepper.column(source)
        by_shape = {s: patches.count_input_positions(layer, s) for s in set(column.shapes)}
        counts = references.without_padding(layer, [by_shape[shape] for shape in column.shapes])
        positions = [references.choose_positions(layer, *entry) for entry in enumerate(counts)]
        rows = input_rows(layer, column, positions, input_qparams, dynamic)
        if rows.shape[1] < 2 or not np.isfinite(rows).all():
            return nearest
        own = allowed[layer.name]
        if not fit_qparams.scheme.is_uniform:
            own = dataclasses.replace(own, range_search=False)
        if layer.name in unpaired or counts != references.counts(layer):
            wanted, clamp = float_results(layer, rows), None
            own = dataclasses.replace(own, regression=False)
        else:
            wanted, clamp = references.outputs(layer)
        matrix, bias = layer.matrix(), layer.bias()
        return solve_layer(matrix, bias, rows, wanted, fit_qparams, own, clamp, layer.taps)

    results = {}
    with single_threaded_blas():
        for layer in progress(layers, "Refining"):
            results[layer.name] = refined(layer)
            writer.write(layer, results[layer.name])
    return dataclasses.replace(plan, layers=plan.layers | results)


def unpaired_values(graph: ir.Graph, plan: Plan) -> set[ir.Value]:
    """In front of a length, the solver rounds only the weights that leave it alone."""
    guarded = upstream_of_lengths(graph)
    return downstream_of_decisions(
        graph,
        lambda node: (
            plan.precision(node) not in (FLOAT_ARITHMETIC if node in guarded else ("float",))
        ),
    )


def _allowed(techniques: Techniques, layer: Layer, plan: Plan) -> Techniques:
    """Shared weights must round alike to be stored once, and a bare MatMul has no bias to move.

    The weights of a layer that is tied to a table must stay near those that they stand for.
    """
    bias_correction = techniques.bias_correction and layer.bias_port is not None
    if layer.shares_weight:
        return Techniques(False, False, False, bias_correction)
    regression = techniques.regression and layer.name not in plan.ties.values()
    return dataclasses.replace(techniques, regression=regression, bias_correction=bias_correction)
