"""Use the graph's structure to find the tensors that hold an attention mask.

Statistics cannot be trusted for this. If no calibration sample has padding, (1 - mask) * -10000
is all zeros, and a range fitted to it would erase the mask. The -10000 is the mask's fill value.
Here a "flag" is a 0/1 tensor, or a tensor computed only from those and from constants, such as
(1 - mask) * -10000.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.core.parts import MASK
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED
from ptqflow.quantizer.masks.bounds import (
    CARRYING,
    Bounds,
    carries_mask,
    constant_bounds,
    operands_of,
    output_bounds,
)

# A score this far below the others is as good as masked: Softmax weights it by e^-12.
MARGIN = 12.0
# Values of at least this magnitude count as fill values, even with no Softmax after them.
HUGE = -MASK


class Masks:
    """Finds a graph's `flags`, `unvaried` and `masked` tensors, in one pass in running order."""

    def __init__(self, graph: ir.Graph, statistics: Statistics) -> None:
        self._statistics, self._scores = statistics, _attention_scores(graph)
        self._bounds: dict[ir.Value, Bounds | None] = {}
        # The lowest and highest value of each flag. These bounds hold for any input.
        self.flags: dict[ir.Value, Bounds] = {}
        # Tensors computed only from inputs that never varied in calibration, like an all-ones mask.
        self.unvaried: set[ir.Value] = set()
        # Tensors that may hold a fill value, such as scores + mask.
        self.masked: set[ir.Value] = set()
        for value in edit.values_of(graph).values():
            node = value.producer()
            operands = operands_of(node) if node else []
            self._bounds[value] = bounds = self._derive_bounds(value, operands)
            is_source = node is None or value.dtype == ir.DataType.BOOL or _is_where(node)
            if bounds and (is_source or any(operand in self.flags for operand in operands)):
                self.flags[value] = bounds
            if self._is_unvaried(value):
                self.unvaried.add(value)
            if self.has_fill_value(value) or self._is_masked(value, operands):
                self.masked.add(value)

    def bounds(self, value: ir.Value) -> Bounds | None:
        """Return the bounds of a flag or of a constant with at most two values, and else None."""
        if value not in self._bounds:
            self._bounds[value] = constant_bounds(edit.constant(value))
        return self._bounds[value]

    def extremes(self, value: ir.Value) -> Bounds:
        """Return the bounds or else the calibrated range, widened to include zero."""
        low, high = self.bounds(value) or self._observed_range(value)
        return min(low, 0), max(high, 0)

    def has_fill_value(self, value: ir.Value) -> bool:
        """Tell whether a tensor has values large enough to mask an attention score."""
        is_score, observed = value in self._scores, self._statistics.get(edit.name(value))
        was_infinite = observed is not None and observed.non_finite
        if is_score and (was_infinite or _peak(self._observed_range(value)) >= HUGE):
            return True
        if (bounds := self.bounds(value)) is None:
            return False
        # Before a Softmax, a small value such as -100 masks too, if a flag switches it on and off.
        is_switched = value in self.flags or any(
            _is_where(node) or node.outputs[0] in self.flags for node in value.consumers()
        )
        return _peak(bounds) >= (MARGIN if is_switched and is_score else HUGE)

    def _derive_bounds(self, value: ir.Value, operands: list[ir.Value]) -> Bounds | None:
        if value.dtype == ir.DataType.BOOL:
            return 0.0, 1.0
        if (node := value.producer()) is None:
            return (0.0, 1.0) if self._may_be_binary_input(value) else None
        if edit.kind(node) == "ConstantOfShape":
            fill = edit.attribute(node, "value")
            return constant_bounds(np.zeros(1) if fill is None else fill.numpy())
        # Check activations before constants, so that no large weight is read in vain.
        if not all(map(self.bounds, sorted(operands, key=lambda v: v.const_value is not None))):
            return None
        bounds = output_bounds(node, [b for b in map(self.bounds, operands) if b])
        # Values outside the bounds show that an integer input was not 0/1 after all.
        if bounds and (observed := self._statistics.get(edit.name(value))):
            low, high = bounds
            return bounds if low <= observed.minimum <= observed.maximum <= high else None
        return bounds

    def _may_be_binary_input(self, value: ir.Value) -> bool:
        # Integer inputs have no statistics, so assume 0/1. `_derive_bounds` checks that later.
        if isinstance(value.type, ir.TensorType) and value.type.dtype.is_integer():
            return True
        observed = self._statistics.get(edit.name(value))
        if not observed or observed.maximum != 1 or observed.minimum not in (0, 1):
            return False
        # The histogram leaves zeros out, so a tensor of zeros and ones occupies only one bin.
        return len(observed.occupied()[0]) <= 1

    def _is_unvaried(self, value: ir.Value) -> bool:
        looks_constant = edit.name(value) not in self._statistics or self._had_one_value(value)
        if (node := value.producer()) is None:
            return bool(self._statistics) and looks_constant
        kind, sources = edit.kind(node), edit.activations(node)
        # A MatMul of two activations may be the outer product that makes a square mask.
        is_layer = kind in WEIGHTED and not (kind == "MatMul" and len(sources) == 2)
        if is_layer or kind in roles.SHAPE_OPERATORS or any(edit.subgraphs(node)):
            return False
        if floats := [source for source in sources if edit.name(source) in self._statistics]:
            return self.unvaried.issuperset(floats)
        return looks_constant and not self.unvaried.isdisjoint(sources)

    def _is_masked(self, value: ir.Value, operands: list[ir.Value]) -> bool:
        if self.bounds(value):
            return False
        if value in self.unvaried and self._had_one_value(value):
            return True
        node = value.producer()
        if node is None or any(edit.subgraphs(node)):
            # Scores from a graph input or a subgraph cannot be traced, so assume they are masked.
            return value in self._scores
        if not carries_mask(node):
            return False
        if edit.kind(node) in ("Mul", "Div"):
            # Real data times a large constant is no mask, so ignore constants. A flag times -10000
            # never gets here, because it has bounds.
            operands = [operand for operand in operands if operand.const_value is None]
        return any(self._brings_mask(operand, value) for operand in operands)

    def _brings_mask(self, operand: ir.Value, result: ir.Value) -> bool:
        if operand.const_value is not None and (bounds := self.bounds(operand)):
            if _is_where(result.producer()):
                return self.has_fill_value(operand) or self._exceeds_calibration(bounds, result)
            # An added mask holds both 0, for visible positions, and a fill value.
            return 0 in bounds and self.has_fill_value(operand)
        if operand in self.flags and self._exceeds_calibration(self.flags[operand], operand):
            return True
        return operand in self.masked

    def _exceeds_calibration(self, bounds: Bounds, value: ir.Value) -> bool:
        low, high = self._observed_range(value)
        is_outside = bounds[0] < min(low, 0) or bounds[1] > max(high, 0)
        return is_outside and edit.name(value) in self._statistics

    def _observed_range(self, value: ir.Value) -> Bounds:
        if (array := edit.constant(value)) is not None:
            return float(array.min(initial=0)), float(array.max(initial=0))
        observed = self._statistics.get(edit.name(value))
        return (observed.minimum, observed.maximum) if observed else (0.0, 0.0)

    def _had_one_value(self, value: ir.Value) -> bool:
        observed = self._statistics.get(edit.name(value))
        return bool(observed and observed.size and observed.minimum == observed.maximum)


def position_angles(graph: ir.Graph) -> set[ir.Value]:
    """Find the tensors that lead from token positions to a Sin or Cos.

    Their calibrated range is not safe: padding moves tokens to positions that were never seen.
    """
    from_positions: set[ir.Value] = set()
    for node in graph:
        kind, sources = edit.kind(node), [v for v in operands_of(node) if v.const_value is None]
        is_count = kind == "Cast" and (dtype := edit.operand(node).dtype) and dtype.is_integer()
        follows = kind in (*CARRYING, "Div", "MatMul") and from_positions.issuperset(sources)
        if kind == "Range" or is_count or follows:
            from_positions.update(node.outputs)
    angles: set[ir.Value] = set()
    for node in reversed(graph):
        if edit.kind(node) in ("Cos", "Sin") or not angles.isdisjoint(node.outputs):
            angles |= from_positions.intersection(operands_of(node))
    return angles


def _attention_scores(graph: ir.Graph) -> set[ir.Value]:
    """Find the inputs of attention's Softmax, and the terms that they are made of."""
    scores: set[ir.Value] = set()
    for node in reversed(graph):
        # A Softmax that no node reads gives class probabilities.
        if edit.kind(node) == "Softmax" and node.outputs[0].uses():
            scores.add(edit.operand(node))
        elif edit.kind(node) == "Attention" and (mask := edit.optional(node, 3)):
            scores.add(mask)
        elif carries_mask(node) and not scores.isdisjoint(node.outputs):
            scores.update(operands_of(node))
    return scores


def _is_where(node: ir.Node | None) -> bool:
    return edit.kind(node) == "Where"


def _peak(bounds: Bounds) -> float:
    return max(-bounds[0], bounds[1])
