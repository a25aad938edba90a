"""Ranges that let masked attention scores be quantized.

A mask's fill value, such as -10000, need not be kept exactly. A masked score only has to end up
`MARGIN` below the lowest real score. The depth is the smallest fill value, in magnitude, that is
enough. Clipping the range at the depth leaves most integer levels for the real scores.
"""

import itertools
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.quantizer.masks.analysis import MARGIN, Masks
from ptqflow.quantizer.masks.bounds import Bounds, operands_of

# A clipped mask still works after it has passed through the integer kernels of these operators.
SATURATING = roles.MOVING | {"Add", "Concat", "Div", "Max", "Mul", "Neg", "Sub", "Where"}


def saturable_tensors(graph: ir.Graph) -> set[ir.Value]:
    """Find the tensors that may be clipped, because their values feed nothing but a Softmax."""
    saturable: set[ir.Value] = set()

    def tolerates(consumer: ir.Node) -> bool:
        is_end = edit.kind(consumer) in ("Softmax", *roles.SHAPE_OPERATORS)
        return consumer.graph is graph and (is_end or saturable.issuperset(consumer.outputs))

    for node in reversed(graph):
        for value in node.outputs if edit.kind(node) in SATURATING else ():
            if all(map(tolerates, value.consumers())) and not value.is_graph_output():
                saturable.add(value)
    return saturable


def saturated_ranges(
    graph: ir.Graph, masks: Masks, saturable: set[ir.Value]
) -> dict[ir.Value, Bounds]:
    """Return the masked tensors' ranges, or {} if any is unknown, since layers share masks."""
    ends: dict[ir.Value, list[float]] = defaultdict(list)
    for node in graph:
        if edit.kind(node) == "Softmax" and edit.operand(node) in masks.masked:
            if not (depths := _depths(edit.operand(node), masks, saturable)):
                return {}
            for value, depth in depths.items():
                low, high = masks.extremes(value)
                # The depth is positive in a mask that is subtracted.
                ends[value] += [depth, high if depth < 0 else low]
    if not np.isfinite([*itertools.chain(*ends.values())]).all():
        return {}
    return {value: (min(numbers), max(numbers)) for value, numbers in ends.items()}


def _depths(logits: ir.Value, masks: Masks, saturable: set[ir.Value]) -> dict[ir.Value, float]:
    """Find the fill value that each masked tensor upstream of `logits` must be able to hold.

    The result is empty unless the logits are a weighted sum of masks and real scores.
    """
    # The factor by which each masked tensor enters the logits.
    gains, pending = {logits: 1.0}, [logits]
    # The range of the real scores' sum.
    lowest = highest = 0.0
    for value in pending:
        if value not in saturable:
            # Stop here. The tensor must be a pure mask: scores mixed into it have no known range.
            is_mask_input = value.producer() is None and masks.has_fill_value(value)
            if not (is_mask_input or masks.bounds(value)):
                return {}
            continue
        for term, factor in _terms(edit.producer(value), masks):
            gain = gains[value] * factor
            if not gain:
                return {}
            if _holds_mask(term, masks):
                if term not in gains:
                    pending.append(term)
                gains[term] = gain
            else:
                ends = [gain * end for end in masks.extremes(term)]
                lowest, highest = lowest + min(ends), highest + max(ends)
    # A mask must push even the highest score down to this floor.
    floor = lowest - MARGIN
    return {v: floor if v is logits else (floor - highest) / gain for v, gain in gains.items()}


def _terms(node: ir.Node, masks: Masks) -> list[tuple[ir.Value, float]]:
    """List the operands that add up to a node's output, each with its factor, or 0 if unknown."""
    kind, operands = edit.kind(node), operands_of(node)
    if kind == "Div":
        divisor = edit.scalar(operands[1])
        return [(operands[0], 1 / divisor if divisor else 0.0)]
    if kind == "Mul":
        # The multiplier must be a single number, or a flag that switches the mask on.
        multiplier, term = sorted(operands, key=lambda value: _holds_mask(value, masks))
        low, high = masks.bounds(multiplier) or (0.0, 0.0)
        is_known = (low == high or 0 in (low, high)) and not _holds_mask(multiplier, masks)
        return [(term, max(low, high, key=abs) if is_known else 0.0)]
    signs = {"Neg": [-1.0], "Sub": [1.0, -1.0]}.get(kind, [1.0] * len(operands))
    return list(zip(operands, signs, strict=True))


def _holds_mask(value: ir.Value, masks: Masks) -> bool:
    return value in masks.masked or masks.has_fill_value(value)
