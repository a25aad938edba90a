"""Give the masks of attention a range that a grid can hold.

A mask is a huge negative number, which only has to reach Softmax far enough under every score. A
grid saturates, so it is enough to choose the ranges as if the mask were just that deep.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles
from ptqflow.numerics.parts import MASK
from ptqflow.numerics.statistics import TensorStatistics

# A masked token then weighs at most e^-12 of the lowest score's token.
MARGIN = 12.0
# Through these a deep mask stays deep, and through a positive scale.
CARRYING = roles.MOVING | {"Add", "Concat", "Where"}


def with_shallow_masks(graph: ir.Graph, statistics: Statistics) -> Statistics:
    """With stand-ins for the tensors and constants that hold a mask on its way to a Softmax."""
    floors: dict[ir.Value, float] = {}
    for node in graph:
        if edit.kind(node) == "Softmax":
            for value, floor in _floors(edit.operand(node), statistics).items():
                floors[value] = min(floor, floors.get(value, 0))
    if not all(_only_masks(value, floors) for value in floors):
        return statistics
    return statistics | {edit.name(v): _stand_in(v, f, statistics) for v, f in floors.items()}


def _floors(logits: ir.Value, statistics: Statistics) -> dict[ir.Value, float]:
    """How deep each masked tensor upstream must be. Empty if there is none, or one is unclear."""
    masked = [logits] if _is_masked(logits, statistics) else []
    # What each is multiplied by on its way.
    gains = {logits: 1.0}
    lowest = highest = 0.0
    for value in masked:
        if (node := value.producer()) is None:
            continue
        kind, number = edit.kind(node), edit.scalar(_constant_of(node)) or 0
        makes_it = kind == "Mul" and number <= MASK
        factor = number if kind == "Mul" else 1 / number if kind == "Div" and number else 0
        if not (makes_it or factor > 0 or kind in CARRYING):
            return {}
        for source in roles.data_operands(node):
            if _is_masked(source, statistics):
                masked += [] if source in masked else [source]
                gains[source] = gains[value] * (factor if factor > 0 else 1)
            elif kind in CARRYING:
                low, high = (gains[value] * end for end in _extremes(source, statistics))
                lowest, highest = lowest + min(low, 0), highest + max(high, 0)
    floor = lowest - MARGIN
    return {
        value: floor if value is logits else (floor - highest) / gains[value] for value in masked
    }


def _constant_of(node: ir.Node) -> ir.Value | None:
    return next((v for v in node.inputs if v is not None and v.const_value is not None), None)


def _is_masked(value: ir.Value, statistics: Statistics) -> bool:
    seen = statistics.get(edit.name(value))
    return bool(seen and seen.non_finite) or _extremes(value, statistics)[0] <= MASK


def _extremes(value: ir.Value, statistics: Statistics) -> tuple[float, float]:
    if (array := edit.constant(value)) is not None:
        return float(array.min(initial=0)), float(array.max(initial=0))
    seen = statistics.get(edit.name(value))
    return (seen.minimum, seen.maximum) if seen else (0.0, 0.0)


def _only_masks(value: ir.Value, floors: dict[ir.Value, float]) -> bool:
    """Whether nothing else reads its values. A constant is rounded for each reader apart."""
    readers = (n for n in value.consumers() if edit.kind(n) not in roles.SHAPE_OPERATORS)
    is_kept = all(edit.kind(n) == "Softmax" or n.outputs[0] in floors for n in readers)
    return value.const_value is not None or (is_kept and not value.is_graph_output())


def _stand_in(value: ir.Value, floor: float, statistics: Statistics) -> TensorStatistics:
    """Evenly spread values, of which no range method clips much."""
    seen = statistics.get(edit.name(value))
    count = max(int(seen.size if seen else 0), 2)
    highest = max(_extremes(value, statistics)[1], 0)
    return TensorStatistics.of(np.linspace(floor, highest, count, dtype=np.float32))
