"""The reasons why a node cannot run on integers, whatever its neighbours do.

An obstacle is a short reason that the summary shows, or None if the node can be integer. Without
statistics, only the graph is checked.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.backends.operators import Operators, PatternRule, pattern_rule
from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED
from ptqflow.graph.patterns.match import Match
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.quantizer.masks.ranges import NO_RANGE, MaskStatistics, lacks_range


def node_obstacle(node: ir.Node, operators: Operators, statistics: Statistics | None) -> str | None:
    """Return why a node that is not a `Layer` cannot run on integers, or None if it can."""
    if operators.is_integer_lookup(node):
        return None
    kind = edit.kind(node)
    if kind in WEIGHTED and any(v and v.const_value is not None for v in node.inputs[:2]):
        return "its weights are not a float32 matrix"
    if kind in WEIGHTED and kind not in operators.kernels:
        return "has no constant weights"
    if any(edit.subgraphs(node)):
        return "its subgraphs are planned separately"
    if not (kind in operators.kernels or roles.moves_values(node) or roles.clamp_bounds(node)):
        return f"no integer kernel for this {kind}"
    return _value_obstacle(node, statistics) or operators.kernel_obstacle(node)


def pattern_stays_float(match: Match, operators: Operators, statistics: Statistics | None) -> bool:
    rule = pattern_rule(match, operators)
    if rule is PatternRule.ALL_OR_NONE:
        return any(node_obstacle(node, operators, statistics) for node in match.nodes)
    if rule is PatternRule.FUSED:
        return any(_tensor_obstacle(value, statistics) for value in (match.input, match.output))
    return rule is PatternRule.FLOAT


def _value_obstacle(node: ir.Node, statistics: Statistics | None) -> str | None:
    for value in (*roles.data_inputs(node), *node.outputs):
        if reason := _tensor_obstacle(value, statistics):
            return reason
    statistics = statistics or {}
    if any(isinstance(statistics.get(edit.name(v)), MaskStatistics) for v in node.outputs):
        return "it computes a mask"
    # Constants must be finite, except a Clip's limits and masks that have a range in `statistics`.
    arrays = (edit.constant(v) for v in node.inputs if v and v.name not in statistics)
    if roles.clamp_bounds(node) or all(a is None or np.isfinite(a).all() for a in arrays):
        return None
    return "its constant holds NaN or infinity"


def _tensor_obstacle(value: ir.Value, statistics: Statistics | None) -> str | None:
    is_float = value.dtype == ir.DataType.FLOAT if statistics is None else value.name in statistics
    if not is_float or value.const_value is not None:
        return "does not compute on float32 activations"
    observed = statistics[edit.name(value)] if statistics else None
    if observed and observed.non_finite:
        return "NaN or infinity passes through it"
    return why_uncalibrated(value) or (NO_RANGE if lacks_range(observed) else None)
