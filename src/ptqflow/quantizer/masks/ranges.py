"""Keep masks working once the tensors around them are quantized.

1. A flag gets the range of both its values, whichever of them calibration saw.
2. What a mask fills in stays float, and so do the nodes that compute a mask or the angles
   of a position embedding.
3. A target may want attention in integers throughout. There a mask only has to reach Softmax far
   enough under every score. Quantizing saturates, so the ranges are chosen as if it were that deep.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, fields

import numpy as np
import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.core.statistics import TensorStatistics
from ptqflow.graph import edit, roles
from ptqflow.quantizer.masks.analysis import MARGIN, Masks, operands_of, position_angles

# Their integer kernels pass a saturated mask on.
SATURATING = roles.MOVING | {"Add", "Concat", "Div", "Max", "Mul", "Neg", "Sub", "Where"}
NO_RANGE = "calibration shows no range for the mask, positions or unvaried input that it reads"


@dataclass(frozen=True, eq=False)
class MaskStatistics(TensorStatistics):
    """Of a tensor that a float node must compute."""

    # Whether its readers may quantize it.
    has_range: bool

    @classmethod
    def like(cls, seen: TensorStatistics, has_range: bool) -> "MaskStatistics":
        copied = {field.name: getattr(seen, field.name) for field in fields(TensorStatistics)}
        return cls(**copied, has_range=has_range)


def lacks_range(seen: TensorStatistics | None) -> bool:
    return isinstance(seen, MaskStatistics) and not seen.has_range


def with_masks(graph: ir.Graph, statistics: Statistics, target: Target) -> Statistics:
    """With other statistics for the tensors and constants that hold a mask."""
    integer_masks = target.capabilities.quantizes_masks
    masks, result = Masks(graph, statistics), dict(statistics)
    measured = {v: statistics[n] for n, v in edit.values_of(graph).items() if n in statistics}
    unbounded = masks.masked | position_angles(graph)
    for value, seen in measured.items():
        is_flag, is_filled = value in masks.flags, value in unbounded
        if is_flag and not is_filled:
            seen = TensorStatistics.of(np.resize(masks.flags[value], _count(seen)))
        if is_filled or (not integer_masks if is_flag else value in masks.unvaried):
            seen = MaskStatistics.like(seen, has_range=not is_filled)
        result[edit.name(value)] = seen
    if not integer_masks:
        return result
    saturable = _saturable(graph)
    for value, ends in _saturated_ranges(graph, masks, saturable).items():
        # Evenly spread values, of which no range method clips much.
        count = _count(measured.get(value))
        seen = TensorStatistics.of(np.linspace(min(ends), max(ends), count, dtype=np.float32))
        if value.producer() and value not in saturable:
            seen = MaskStatistics.like(seen, has_range=True)
        result[edit.name(value)] = seen
    return result


def _count(seen: TensorStatistics | None) -> int:
    return max(int(seen.size if seen else 0), 2)


def _saturated_ranges(
    graph: ir.Graph, masks: Masks, saturable: set[ir.Value]
) -> dict[ir.Value, list[float]]:
    """The values that each masked tensor must hold. Layers share a mask, so it is all or none."""
    ranges: dict[ir.Value, list[float]] = defaultdict(list)
    for node in graph:
        if edit.kind(node) == "Softmax" and edit.operand(node) in masks.masked:
            if (depths := _depths(edit.operand(node), masks, saturable)) is None:
                return {}
            for value, depth in depths.items():
                low, high = masks.extremes(value)
                ranges[value] += [depth, high if depth < 0 else low]
    return ranges if np.isfinite([*itertools.chain(*ranges.values())]).all() else {}


def _depths(
    logits: ir.Value, masks: Masks, saturable: set[ir.Value]
) -> dict[ir.Value, float] | None:
    """How far the mask must reach in each tensor on its way to Softmax. None if that is unclear."""
    # What each is multiplied by on that way.
    gains, masked = {logits: 1.0}, [logits]
    lowest = highest = 0.0
    for value in masked:
        if value not in saturable:
            # It must be a mask alone, since the range of any scores in it is not known.
            is_given = value.producer() is None and masks.is_filler(value)
            if not (is_given or masks.bounds(value)):
                return None
            continue
        node = edit.producer(value)
        for source, factor in _terms(node, masks):
            gain = gains[value] * factor
            if not gain:
                return None
            if _is_masked(source, masks):
                masked += [] if source in gains else [source]
                gains[source] = gain
            else:
                ends = [gain * end for end in masks.extremes(source)]
                lowest, highest = lowest + min(ends), highest + max(ends)
    floor = lowest - MARGIN
    return {v: floor if v is logits else (floor - highest) / gain for v, gain in gains.items()}


def _is_masked(value: ir.Value, masks: Masks) -> bool:
    return value in masks.masked or masks.is_filler(value)


def _terms(node: ir.Node, masks: Masks) -> list[tuple[ir.Value, float]]:
    """The operands that make up the result, each with its factor. That is 0 if it is not known."""
    kind, operands = edit.kind(node), operands_of(node)
    if kind == "Div":
        return [(operands[0], 1 / (edit.scalar(operands[1]) or np.inf))]
    if kind == "Mul":
        # The other is a scale, or the flag that switches the mask on.
        other, term = sorted(operands, key=lambda value: _is_masked(value, masks))
        low, high = masks.bounds(other) or (0.0, 0.0)
        is_clear = (low == high or 0 in (low, high)) and not _is_masked(other, masks)
        return [(term, max(low, high, key=abs) if is_clear else 0.0)]
    signs = {"Neg": [-1.0], "Sub": [1.0, -1.0]}.get(kind, [1.0] * len(operands))
    return list(zip(operands, signs, strict=True))


def _saturable(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that an integer node may cut off, since only a Softmax sees their values."""
    found: set[ir.Value] = set()

    def is_indifferent(reader: ir.Node) -> bool:
        ends = edit.kind(reader) in ("Softmax", *roles.SHAPE_OPERATORS)
        return reader.graph is graph and (ends or found.issuperset(reader.outputs))

    for node in reversed(graph):
        if edit.kind(node) in SATURATING:
            found.update(
                value
                for value in node.outputs
                if all(map(is_indifferent, value.consumers())) and not value.is_graph_output()
            )
    return found
