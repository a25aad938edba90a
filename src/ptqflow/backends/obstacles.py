"""Why a node's values cannot lie on grids, on any target."""

import numpy as np
import onnx_ir as ir

from ptqflow.backends.masks import NO_RANGE, MaskStatistics, lacks_range
from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles
from ptqflow.graph.uncalibrated import why_uncalibrated


def value_obstacle(node: ir.Node, statistics: Statistics | None) -> str | None:
    for value in (*roles.data_inputs(node), *node.outputs):
        if reason := tensor_obstacle(value, statistics):
            return reason
    if any(isinstance((statistics or {}).get(edit.name(v)), MaskStatistics) for v in node.outputs):
        return "it computes a mask"
    # A mask has a finite stand-in among the statistics.
    arrays = (edit.constant(v) for v in node.inputs if v and v.name not in (statistics or ()))
    if roles.clamp_bounds(node) or all(a is None or np.isfinite(a).all() for a in arrays):
        return None
    return "its constant holds NaN or infinity"


def tensor_obstacle(value: ir.Value, statistics: Statistics | None) -> str | None:
    is_float = value.dtype == ir.DataType.FLOAT if statistics is None else value.name in statistics
    if not is_float or value.const_value is not None:
        return "does not compute on float32 activations"
    seen = statistics[edit.name(value)] if statistics else None
    if seen and seen.non_finite:
        return "NaN or infinity passes through it"
    return why_uncalibrated(value) or (NO_RANGE if lacks_range(seen) else None)
