"""Find the tensors that hold a mask, from the graph: calibration may have seen no padding.

Without padding, (1 - mask) * -10000 is all zeros, and a range that is fitted to it erases the mask.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.core.parts import MASK
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED

Bounds = tuple[float, float]

# A token whose score is this far under another's weighs e^-12 of it.
MARGIN = 12.0
# Each value of their result is a value of an operand.
COPYING = roles.MOVING | {"Cast", "Concat", "Identity", "ScatterND", "Trilu", "Where"}
# Their results are extreme where their operands are.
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
# What a mask fills in is still there in their result.
CARRYING = COPYING | {"Add", "Clip", "Max", "Min", "Mul", "Neg", "Sub", "Sum"}


class Masks:
    def __init__(self, graph: ir.Graph, statistics: Statistics) -> None:
        self._statistics, self._scores = statistics, _attention_scores(graph)
        self._bounds: dict[ir.Value, Bounds | None] = {}
        # Computed from flags of 0 and 1 and from constants, so their bounds are known.
        self.flags: dict[ir.Value, Bounds] = {}
        # Computed only from inputs that never varied in calibration, such as a mask of all ones.
        self.unvaried: set[ir.Value] = set()
        # They hold what a mask fills in, which is huge or which calibration did not see.
        self.masked: set[ir.Value] = set()
        for value in edit.values_of(graph).values():
            node = value.producer()
            operands = operands_of(node) if node else []
            self._bounds[value] = bounds = self._derive_bounds(value, operands)
            is_flag = node is None or value.dtype == ir.DataType.BOOL
            if bounds and (is_flag or any(v in self.flags for v in operands) or _selects(node)):
                self.flags[value] = bounds
            if self._is_unvaried(value):
                self.unvaried.add(value)
            if self.is_filler(value) or self._is_filled(value, operands):
                self.masked.add(value)

    def bounds(self, value: ir.Value) -> Bounds | None:
        """Whatever the inputs are. None for a tensor that depends on data."""
        if value not in self._bounds:
            self._bounds[value] = _two_values(edit.constant(value))
        return self._bounds[value]

    def extremes(self, value: ir.Value) -> Bounds:
        """The bounds, or else what calibration saw. Zero lies between them."""
        low, high = self.bounds(value) or self._seen_range(value)
        return min(low, 0), max(high, 0)

    def is_filler(self, value: ir.Value) -> bool:
        """Whether it is so large that it hides what it is added to, or put in the place of."""
        if value in self._scores and self._is_seen_huge(value):
            return True
        if (bounds := self.bounds(value)) is None:
            return False
        is_switched = value in self.flags or any(
            _selects(node) or node.outputs[0] in self.flags for node in value.consumers()
        )
        return _peak(bounds) >= (MARGIN if is_switched and value in self._scores else -MASK)

    def _derive_bounds(self, value: ir.Value, operands: list[ir.Value]) -> Bounds | None:
        node, seen = value.producer(), self._statistics.get(edit.name(value))
        if value.dtype == ir.DataType.BOOL:
            return 0.0, 1.0
        if node is None:
            # Integers have no statistics. They are checked once they are cast to float.
            is_integer = isinstance(value.type, ir.TensorType) and value.type.dtype.is_integer()
            is_binary = seen and seen.maximum == 1 and seen.minimum in (0, 1)
            return (0.0, 1.0) if is_integer or (is_binary and self._has_two_values(value)) else None
        if edit.kind(node) == "ConstantOfShape":
            filler = edit.attribute(node, "value")
            return _two_values(np.zeros(1) if filler is None else filler.numpy())
        # Activations first, so that no large weight is read.
        if not all(map(self.bounds, sorted(operands, key=lambda v: v.const_value is not None))):
            return None
        bounds = _result_bounds(node, [b for b in map(self.bounds, operands) if b])
        if bounds and seen and not bounds[0] <= seen.minimum <= seen.maximum <= bounds[1]:
            return None
        return bounds

    def _is_unvaried(self, value: ir.Value) -> bool:
        is_possible = edit.name(value) not in self._statistics or self._has_one_value(value)
        if (node := value.producer()) is None:
            return bool(self._statistics) and is_possible
        kind, sources = edit.kind(node), edit.activations(node)
        # A MatMul with no weight may make a square mask of a row of flags.
        is_layer = kind in WEIGHTED and not (kind == "MatMul" and len(sources) == 2)
        if is_layer or kind in roles.SHAPE_OPERATORS or any(edit.subgraphs(node)):
            return False
        if floats := [source for source in sources if edit.name(source) in self._statistics]:
            return self.unvaried.issuperset(floats)
        return is_possible and not self.unvaried.isdisjoint(sources)

    def _is_filled(self, value: ir.Value, operands: list[ir.Value]) -> bool:
        if self.bounds(value):
            return False
        node, is_score = value.producer(), value in self._scores
        if self._has_one_value(value) and value in self.unvaried:
            return True
        if node is None or any(edit.subgraphs(node)):
            # Nothing here shows how it was made.
            return is_score
        if not _carries(node):
            return False
        if edit.kind(node) in ("Mul", "Div"):
            # A large factor is a scale, unless it multiplies a flag.
            operands = [operand for operand in operands if operand.const_value is None]
        return any(self._fills(operand, value) for operand in operands)

    def _fills(self, operand: ir.Value, result: ir.Value) -> bool:
        bounds = self.bounds(operand) if operand.const_value is not None else None
        if bounds and _selects(result.producer()):
            return self.is_filler(operand) or self._is_unseen(bounds, result)
        if bounds:
            return 0 in bounds and self.is_filler(operand)
        is_unseen = operand in self.flags and self._is_unseen(self.flags[operand], operand)
        return is_unseen or operand in self.masked

    def _is_unseen(self, bounds: Bounds, value: ir.Value) -> bool:
        low, high = self._seen_range(value)
        is_outside = bounds[0] < min(low, 0) or bounds[1] > max(high, 0)
        return is_outside and edit.name(value) in self._statistics

    def _is_seen_huge(self, value: ir.Value) -> bool:
        seen = self._statistics.get(edit.name(value))
        return bool(seen and seen.non_finite) or _peak(self._seen_range(value)) >= -MASK

    def _seen_range(self, value: ir.Value) -> Bounds:
        if (array := edit.constant(value)) is not None:
            return float(array.min(initial=0)), float(array.max(initial=0))
        seen = self._statistics.get(edit.name(value))
        return (seen.minimum, seen.maximum) if seen else (0.0, 0.0)

    def _has_one_value(self, value: ir.Value) -> bool:
        seen = self._statistics.get(edit.name(value))
        return bool(seen and seen.size and seen.minimum == seen.maximum)

    def _has_two_values(self, value: ir.Value) -> bool:
        """At most. The histogram leaves zeros out."""
        return len(self._statistics[edit.name(value)].occupied()[0]) <= 1


def operands_of(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values reach the result."""
    if edit.kind(node) == "ScatterND":
        return [edit.operand(node, 0), edit.operand(node, 2)]
    return [v for v in node.inputs if v] if edit.kind(node) == "Sum" else roles.data_operands(node)


def _carries(node: ir.Node) -> bool:
    is_scaling = edit.kind(node) == "Div" and bool(edit.scalar(node.inputs[1]))
    return is_scaling or edit.kind(node) in CARRYING


def _selects(node: ir.Node | None) -> bool:
    return edit.kind(node) == "Where"


def _attention_scores(graph: ir.Graph) -> set[ir.Value]:
    """What Softmax reads, and the terms that make it up. A model's last Softmax gives classes."""
    found: set[ir.Value] = set()
    for node in reversed(graph):
        if edit.kind(node) == "Softmax" and node.outputs[0].uses():
            found.add(edit.operand(node))
        elif edit.kind(node) == "Attention" and (mask := edit.optional(node, 3)):
            found.add(mask)
        elif _carries(node) and not found.isdisjoint(node.outputs):
            found.update(operands_of(node))
    return found


def position_angles(graph: ir.Graph) -> set[ir.Value]:
    """What Sin and Cos read of counted positions. Padding moves tokens to ones that are unseen."""
    counted: set[ir.Value] = set()
    for node in graph:
        kind, sources = edit.kind(node), [v for v in operands_of(node) if v.const_value is None]
        is_whole = kind == "Cast" and (dtype := edit.operand(node).dtype) and dtype.is_integer()
        follows = kind in (*CARRYING, "Div", "MatMul") and counted.issuperset(sources)
        if kind == "Range" or is_whole or follows:
            counted.update(node.outputs)
    angles: set[ir.Value] = set()
    for node in reversed(graph):
        if edit.kind(node) in ("Cos", "Sin") or not angles.isdisjoint(node.outputs):
            angles |= counted.intersection(operands_of(node))
    return angles


def _result_bounds(node: ir.Node, operands: list[Bounds]) -> Bounds | None:
    kind = edit.kind(node)
    with np.errstate(all="ignore"):
        corners = itertools.product(*np.array(operands, np.float32))
        if kind in COPYING:
            ends = [*itertools.chain(*operands), *[0.0] * (kind == "Trilu")]
        elif kind in MONOTONIC:
            ends = list(itertools.starmap(MONOTONIC[kind], corners))
        elif _carries(node) and kind == "Div":
            ends = list(itertools.starmap(np.divide, corners))
        else:
            return None
    return None if np.isnan(ends).any() else (float(min(ends)), float(max(ends)))


def _two_values(array: np.ndarray | None) -> Bounds | None:
    """Of a constant that has no more. Most weights show a third in their first few."""
    if array is None or array.dtype.kind not in "biuf" or not array.size:
        return None
    if len(np.unique(array.flat[:16])) > 2:
        return None
    low, high = array.min(), array.max()
    return (float(low), float(high)) if ((array == low) | (array == high)).all() else None


def _peak(bounds: Bounds) -> float:
    return max(-bounds[0], bounds[1])
