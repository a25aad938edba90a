"""What reads a tensor downstream, which decides the errors in it that matter."""

import math

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.core.ranges.request import MATRIX_USE, PLAIN_USE, Response, Use
from ptqflow.graph import edit, roles
from ptqflow.graph.patterns import pattern_reading
from ptqflow.graph.patterns.elementwise import unary_function
from ptqflow.graph.patterns.match import value_consumers
from ptqflow.graph.uncalibrated import why_uncalibrated

GATES = ("Sigmoid", "HardSigmoid")


def use_of(value: ir.Value, statistics: Statistics) -> Use:
    if any(edit.kind(node) in ("Gemm", "MatMul") for node in value.consumers()):
        return MATRIX_USE
    if (match := pattern_reading(value)) and match.function:
        response, result = match.function, match.output
    else:
        own = _gate_response(value) or _sum_response(value, statistics)
        response, result = own or PLAIN_USE.response, value
    copies = _pooled_copies(result)
    return Use(response, min(copies * PLAIN_USE.clipping_weight, MATRIX_USE.clipping_weight))


def _pooled_copies(value: ir.Value) -> float:
    """How many times the share of a peak among the values grows in the MaxPools downstream."""
    pools = (node for node in value.consumers() if edit.kind(node) == "MaxPool")
    return max(
        (
            math.prod(edit.attribute(pool, "kernel_shape")) * _pooled_copies(pool.outputs[0])
            for pool in pools
        ),
        default=1.0,
    )


def _gate_response(value: ir.Value) -> Response | None:
    consumers = value_consumers(value)
    if len(consumers) != 1 or value.is_graph_output() or edit.kind(consumers[0]) not in GATES:
        return None
    return unary_function(consumers[0])


def _sum_response(value: ir.Value, statistics: Statistics) -> Response | None:
    """Under a Relu, a term so negative that the other cannot make up for it is as good as any."""
    add = edit.only_consumer(value)
    if add is None or edit.kind(add) != "Add":
        return None
    bounds = roles.clamp_bounds(edit.only_consumer(add.outputs[0]))
    other = statistics.get(edit.name(edit.other_operand(add, value)))
    if bounds is None or other is None or why_uncalibrated(*add.outputs):
        return None
    return lambda x: np.clip(x, bounds[0] - other.maximum, bounds[1] - other.minimum)
