"""Choose the float nodes that compute in float16 or bfloat16.

1. In mode float, every node that can. Otherwise the layers that stayed float, and what follows them
   up to the next integer node.
2. A node stays float32 if its constants, or the values that calibration saw, do not fit.
3. So does one that a mask passes through: as infinity, it makes NaN of a row that it hides wholly.
4. And one that computes the angles of a position embedding, which need more digits.
"""

import functools

import numpy as np
import onnx_ir as ir

from ptqflow.backends.mask_analysis import Masks, position_angles
from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import Assignment, Decision
from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED
from ptqflow.graph.schemas import retypable

MAX_FLOAT16 = 65504.0
# For values larger than any that calibration saw.
HEADROOM = 4


def assign_half(
    model: ir.Model,
    assignment: Assignment,
    target: Target,
    node_settings: NodeSettings,
    statistics: Statistics,
) -> Assignment:
    graph, whole = model.graph, node_settings.general.mode == "float"
    # What the user leaves out is narrowed only if a setting says so.
    left_out = node_settings.ruled_out()
    changed: Assignment = {}
    narrow: set[ir.Value] = set()
    masked = functools.cache(lambda: Masks(graph, statistics).filled | position_angles(graph))
    for node in graph:
        name, dtype = edit.name(node), target.float_dtype(node_settings.options(node))
        is_barred = name in left_out and (whole or node_settings.options(node).float_dtype != dtype)
        if dtype == "float32" or assignment[name].precision != "float" or is_barred:
            continue
        if any(v and v.is_graph_input() and v.is_initializer() for v in node.inputs):
            continue  # An optional input's default is no constant to convert.
        if not (whole or edit.kind(node) in WEIGHTED or narrow.intersection(node.inputs)):
            continue
        opset = max(model.opset_imports[""], DTYPES[dtype].min_opset)
        if (found := retypable(node, opset, dtype)) is None:
            changed[name] = Decision("float", f"this {edit.kind(node)} cannot take {dtype}")
            continue
        values = [*(edit.operand(node, index) for index in found[0]), *found[1]]
        if not all(v.dtype == ir.DataType.FLOAT or v.name in statistics for v in values):
            changed[name] = Decision("float", "does not compute on float32 activations")
        elif dtype == "float16" and not all(_fits(value, statistics) for value in values):
            changed[name] = Decision("float", "its values do not fit float16")
        elif not masked().isdisjoint(values):
            changed[name] = Decision("float", "a mask or positions pass through it")
        else:
            reason = "quantize.mode is float" if whole else assignment[name].reason
            changed[name] = Decision(dtype, reason)
            narrow.update(found[1])
    return changed


def _fits(value: ir.Value, statistics: Statistics) -> bool:
    if (array := edit.constant(value)) is not None:
        peak = np.abs(array[np.isfinite(array)]).max(initial=0)
        return bool(peak == 0 or np.finfo(np.float16).tiny <= peak <= MAX_FLOAT16)
    seen = statistics.get(edit.name(value))
    return seen is None or HEADROOM * max(seen.maximum, -seen.minimum) <= MAX_FLOAT16
