"""Refine a plan's layers in running order.

Each layer is fitted on the inputs that the quantized layers before it really give, so it also
takes back what it can of their errors.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from ptqflow.base.parallel import ordered_map, single_threaded_blas
from ptqflow.base.progress import progress
from ptqflow.emit.activations import quantize_activations
from ptqflow.emit.layers import LayerWriter
from ptqflow.emit.opset import working_copy
from ptqflow.graph import edit, patches
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.numerics.grid import Grid, dynamic_grid
from ptqflow.planning.fit import WeightFitter
from ptqflow.planning.plan import LayerWeights, Plan
from ptqflow.planning.targets import arithmetic_for
from ptqflow.refine.references import References
from ptqflow.refine.solve import Techniques, solve_layer
from ptqflow.runtime.stepper import Column, Stepper


def refine(
    model: ir.Model, plan: Plan, references: References, techniques: Techniques, apart: bool = False
) -> Plan:
    """With `apart`, each layer is fitted as if it were the only one that is quantized."""
    work = working_copy(model, plan)
    layers = [layer for layer in layers_of(work.graph) if layer.name in plan.layers]
    # Noted now, because writing the plan into the graph rewires each layer.
    allowed = {layer.name: _allowed(techniques, layer) for layer in layers}
    fitters = {layer.name: WeightFitter.like(plan, layer) for layer in layers}
    if not apart:
        quantize_activations(work, plan)
    writer = LayerWriter(work, plan)
    stepper = Stepper(work, references.samples, arithmetic_for(plan.target))

    def refined(layer: Layer) -> LayerWeights:
        nearest, fit_grid = plan.layers[layer.name], fitters[layer.name]
        input_grid = fit_grid.input_grid
        if not layer.is_plain or layer.input.const_value is not None:
            return nearest
        reads_codes = input_grid is not None and not apart
        source = edit.operand(edit.producer(layer.input)) if reads_codes else layer.input
        dynamic = plan.placement[layer.name].precision == "dynamic"
        rows = _input_rows(layer, stepper.column(source), references, input_grid, dynamic)
        if rows.shape[1] < 2:
            return nearest
        (wanted, clamp), matrix = references.outputs(layer), layer.matrix()
        return solve_layer(matrix, layer.bias(), rows, wanted, fit_grid, allowed[layer.name], clamp)

    results = {}
    with single_threaded_blas():
        for layer in progress(layers, "Refining"):
            results[layer.name] = refined(layer)
            if not apart:
                writer.write(layer, results[layer.name])
    return dataclasses.replace(plan, layers=plan.layers | results)


def _allowed(techniques: Techniques, layer: Layer) -> Techniques:
    """Tied weights must round alike to be stored once, and a bare MatMul has no bias to move."""
    bias_correction = techniques.bias_correction and layer.bias_port is not None
    if layer.shares_weight:
        return Techniques(False, False, False, bias_correction)
    return dataclasses.replace(techniques, bias_correction=bias_correction)


def _input_rows(
    layer: Layer, column: Column, references: References, grid: Grid | None, dynamic: bool
) -> np.ndarray:
    """(groups, positions, inputs), as the layer's kernel will see them."""
    positions = references.positions(layer)
    ends = np.cumsum([0, *map(len, positions)])
    rows = np.empty((layer.groups, ends[-1], layer.fan_in), np.float32)

    def gather(index: int) -> None:
        x = column[index]
        seen = dynamic_grid(x) if dynamic else grid
        if seen is None or x.dtype == np.float32:
            part = patches.input_rows(layer, x, positions[index], 0)
            part = part if seen is None else seen.snap(part)
        else:
            part = seen.dequantize(
                patches.input_rows(layer, x, positions[index], int(seen.zero_point))
            )
        rows[:, ends[index] : ends[index + 1]] = part

    for _ in ordered_map(gather, range(len(positions))):
        pass
    return rows
