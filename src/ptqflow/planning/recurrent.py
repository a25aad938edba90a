"""An LSTM's two matrices, which ONNX Runtime can multiply as integers on dynamic grids."""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.numerics.grid import Grid, Scheme
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Decision, LayerWeights, Plan

MATRICES = {"W": 1, "R": 2}


def place_lstm(node: ir.Node, options: QuantizeOptions) -> Decision:
    matrices = [edit.constant(node.inputs[index]) for index in MATRICES.values()]
    if any(m is None or m.dtype != np.float32 or not np.isfinite(m).all() for m in matrices):
        return Decision("float", "its weights are no finite float32 constants")
    if edit.attribute(node, "layout"):
        return Decision("float", "the integer kernel takes time as the first axis")
    if options.mode != "dynamic":
        return Decision("float", "an LSTM is quantized only if its mode is dynamic")
    return Decision("dynamic", "quantize.mode is dynamic")


def fit_lstm(node: ir.Node, scheme: Scheme, per_channel: bool) -> dict[str, LayerWeights]:
    """The kernel takes one zero point for each direction, so the grids are symmetric."""
    fitted = {}
    for part, index in MATRICES.items():
        matrix = np.asarray(edit.constant(node.inputs[index]))
        peak = np.abs(matrix).max(2 if per_channel else (1, 2), keepdims=True)
        scale = scheme.fit(-peak, peak).scale
        grid = Grid(scheme, scale, np.full(scale.shape, scheme.middle, scheme.storage))
        fitted[f"{node.name}/{part}"] = LayerWeights(grid, grid.quantize(matrix), None)
    return fitted


def refit_lstms(graph: ir.Graph, plan: Plan) -> dict[str, LayerWeights]:
    """From the graph's present weights, on grids of the plan's kind."""
    fitted: dict[str, LayerWeights] = {}
    for node in graph:
        if edit.kind(node) == "LSTM" and (former := plan.layers.get(f"{node.name}/W")):
            fitted |= fit_lstm(node, former.grid.scheme, former.grid.scale.shape[1] > 1)
    return fitted
