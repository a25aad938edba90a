"""Interval arithmetic for the operators that models build masks from."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit, roles

# A tensor's lowest and highest value.
Bounds = tuple[float, float]

# Each output value of these operators is a value of an operand.
COPYING = roles.MOVING | {"Cast", "Concat", "Identity", "ScatterND", "Trilu", "Where"}
# These operators' outputs are lowest and highest when each operand is at one of its bounds.
MONOTONIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Log": np.log,
    "Max": lambda *terms: max(terms),
    "Min": lambda *terms: min(terms),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sub": np.subtract,
    "Sum": lambda *terms: sum(terms),
}
# These operators pass a huge mask value, such as -10000, from an operand on to their output.
CARRYING = COPYING | {"Add", "Clip", "Max", "Min", "Mul", "Neg", "Sub", "Sum"}


def operands_of(node: ir.Node) -> list[ir.Value]:
    """List the inputs whose values reach the output, without indices and conditions."""
    if edit.kind(node) == "ScatterND":
        return [edit.operand(node, 0), edit.operand(node, 2)]
    return [v for v in node.inputs if v] if edit.kind(node) == "Sum" else roles.data_operands(node)


def carries_mask(node: ir.Node) -> bool:
    return edit.kind(node) in CARRYING or _divides_by_constant(node)


def output_bounds(node: ir.Node, operands: list[Bounds]) -> Bounds | None:
    kind = edit.kind(node)
    with np.errstate(all="ignore"):
        corners = itertools.product(*np.array(operands, np.float32))
        if kind in COPYING:
            ends = [*itertools.chain(*operands), *([0.0] if kind == "Trilu" else [])]
        elif kind in MONOTONIC:
            ends = list(itertools.starmap(MONOTONIC[kind], corners))
        elif _divides_by_constant(node):
            ends = list(itertools.starmap(np.divide, corners))
        else:
            return None
    return None if np.isnan(ends).any() else (float(min(ends)), float(max(ends)))


def constant_bounds(array: np.ndarray | None) -> Bounds | None:
    """Return the bounds of a constant that has at most two distinct values, as a mask has."""
    if array is None or array.dtype.kind not in "biuf" or not array.size:
        return None
    # A look at the first few values rules out most weights, without reading them whole.
    if len(np.unique(array.flat[:16])) > 2:
        return None
    low, high = array.min(), array.max()
    return (float(low), float(high)) if ((array == low) | (array == high)).all() else None


def _divides_by_constant(node: ir.Node) -> bool:
    return edit.kind(node) == "Div" and bool(edit.scalar(node.inputs[1]))
