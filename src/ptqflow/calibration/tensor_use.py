"""Find how a tensor is used downstream, which tells the MSE range method what errors matter."""

import math

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.core.ranges.request import MATRIX_USE, PLAIN_USE, Response, Use
from ptqflow.graph import edit, roles
from ptqflow.graph.patterns import pattern_reading
from ptqflow.graph.patterns.activations import unary_function
from ptqflow.graph.patterns.match import value_consumers
from ptqflow.graph.uncalibrated import why_uncalibrated

GATES = ("Sigmoid", "HardSigmoid")


def use_of(value: ir.Value, statistics: Statistics) -> Use:
    if any(edit.kind(node) in ("Gemm", "MatMul") for node in value.consumers()):
        return MATRIX_USE
    if (match := pattern_reading(value)) and match.function:
        response, result = match.function, match.output
    else:
        response = _gate_response(value) or _sum_response(value, statistics) or PLAIN_USE.response
        result = value
    copies = _pooled_copies(result)
    return Use(response, min(copies * PLAIN_USE.clipping_weight, MATRIX_USE.clipping_weight))


def _pooled_copies(value: ir.Value) -> float:
    """The product of the window sizes of the MaxPools after `value`, or 1 if there are none.

    A MaxPool keeps the largest value of each window. So after a 3x3 pool, the share of clipped
    values can be up to 9 times as high.
    """
    pools = (node for node in value.consumers() if edit.kind(node) == "MaxPool")
    windows = {pool.outputs[0]: math.prod(edit.attribute(pool, "kernel_shape")) for pool in pools}
    return max((size * _pooled_copies(pooled) for pooled, size in windows.items()), default=1.0)


def _gate_response(value: ir.Value) -> Response | None:
    consumers = value_consumers(value)
    is_gated = len(consumers) == 1 and edit.kind(consumers[0]) in GATES
    return unary_function(consumers[0]) if is_gated and not value.is_graph_output() else None


def _sum_response(value: ir.Value, statistics: Statistics) -> Response | None:
    """If an Add and a Relu or Clip follow `value`, return a function that clips `value`.

    In relu(x + other), every x under -max(other) gives 0, so clipping such an x costs nothing.
    """
    add = edit.only_consumer(value)
    if add is None or edit.kind(add) != "Add":
        return None
    bounds = roles.clamp_bounds(edit.only_consumer(add.outputs[0]))
    other = statistics.get(edit.name(edit.other_operand(add, value)))
    if bounds is None or other is None or why_uncalibrated(*add.outputs):
        return None
    return lambda x: np.clip(x, bounds[0] - other.maximum, bounds[1] - other.minimum)
