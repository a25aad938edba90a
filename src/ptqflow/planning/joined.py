"""Keep an output that joins unlike ranges off any one grid, which would erase the smaller."""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, joins
from ptqflow.graph.layer import Layer
from ptqflow.numerics.parts import UNLIKE
from ptqflow.planning.plan import Decision, Placement
from ptqflow.planning.selection import Selection
from ptqflow.planning.target import Target

REASON = "its result joins values of very different sizes for an output"


def spare_joined_outputs(
    graph: ir.Graph, layers: Placement, target: Target, selection: Selection, statistics: Statistics
) -> Placement:
    """`layers` has what is decided so far. Each part may still be rounded before it is joined."""
    spared: Placement = {}
    mixed: set[ir.Value] = set()
    for node in joins.output_tails(graph):
        name = edit.name(node)
        sources = [edit.operand(node, index) for index in joins.carried_inputs(node)]
        is_mixed = not mixed.isdisjoint(sources) or _are_unlike(sources, statistics)
        if not is_mixed and not joins.has_unlike_gains(node):
            continue
        mixed.update(node.outputs)
        if Layer.of(node) is None:
            spared[name] = Decision("float", REASON)
        elif layers[name].precision == "integer" and target.gives_codes(node):
            # Its rows of weights differ as much, so each needs a scale of its own.
            by_row = target.per_channel and selection.options(node).per_channel
            if not selection.has_own_mode(node):
                spared[name] = Decision("weights" if by_row else "float", REASON)
    return spared


def _are_unlike(sources: list[ir.Value], statistics: Statistics) -> bool:
    if len(sources) < 2:
        return False
    peaks = [peak for value in sources if (peak := _peak(value, statistics))]
    return bool(peaks) and max(peaks) >= UNLIKE * min(peaks)


def _peak(value: ir.Value, statistics: Statistics) -> float:
    if (array := edit.constant(value)) is not None:
        return float(np.abs(array).max(initial=0)) if array.dtype.kind == "f" else 0.0
    seen = statistics.get(edit.name(value))
    return max(-seen.minimum, seen.maximum) if seen else 0.0
