"""Refine a plan's layers in running order.

Each layer is fitted on the inputs that the quantized layers before it really give, so it also
takes back what it can of their errors.
"""

import dataclasses
import functools

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from ptqflow.base.parallel import ordered_map
from ptqflow.base.progress import progress
from ptqflow.emit.activations import quantize_activations
from ptqflow.emit.layers import LayerWriter
from ptqflow.graph import edit, patches
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.numerics.grid import Grid, dynamic_grid
from ptqflow.planning.fit import weight_grid
from ptqflow.planning.plan import Plan
from ptqflow.planning.targets import needs_exact_arithmetic
from ptqflow.refine.references import References
from ptqflow.refine.solve import Techniques, solve_layer
from ptqflow.runtime.stepper import Column, Stepper


def refine(
    model: ir.Model, plan: Plan, references: References, techniques: Techniques, apart: bool = False
) -> Plan:
    """With `apart`, each layer is fitted as if it were the only one that is quantized."""
    work = model.clone()
    layers = [layer for layer in layers_of(work.graph) if layer.name in plan.layers]
    tied = {layer.name for layer in layers if layer.shares_weight}
    grids = {layer.name: plan.grids.get(edit.name(layer.input)) for layer in layers}
    if not apart:
        quantize_activations(work, plan)
    writer = LayerWriter(work, plan)
    stepper = Stepper(work, references.samples, needs_exact_arithmetic(plan.target))
    refined = dict(plan.layers)
    with threadpool_limits(1, "blas"):
        for layer in progress(layers, "Refining"):
            precision = plan.placement[layer.name].precision
            input_grid = grids[layer.name] if precision == "integer" else None
            if layer.is_plain and layer.input.const_value is None:
                source = (
                    layer.input
                    if apart or not input_grid
                    else edit.operand(edit.producer(layer.input))
                )
                rows = _input_rows(
                    layer, stepper.column(source), references, input_grid, precision == "dynamic"
                )
                first = refined[layer.name].grid
                fit_grid = functools.partial(
                    weight_grid,
                    layer,
                    scheme=first.scheme,
                    per_channel=first.scale.size > 1,
                    input_grid=input_grid,
                )
                allowed = _allowed(techniques, layer, layer.name in tied)
                wanted = references.outputs(layer)
                if rows.size and np.isfinite(rows).all() and np.isfinite(wanted).all():
                    refined[layer.name] = solve_layer(
                        layer.matrix(),
                        layer.bias(),
                        rows,
                        wanted,
                        lambda m, b, f: fit_grid(m, b, fraction=f),
                        allowed,
                    )
            if not apart:
                writer.write(layer, refined[layer.name])
    return dataclasses.replace(plan, layers=refined)


def _allowed(techniques: Techniques, layer: Layer, tied: bool) -> Techniques:
    """Tied weights must round alike to be stored once, and a bare MatMul has no bias to move."""
    bias_correction = techniques.bias_correction and layer.bias_port is not None
    if tied:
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
