"""Replace the calibrated statistics of masks with ones that keep the masks working.

1. A flag (a 0/1 mask, or one scaled to 0/-10000) gets a range that covers both of its values, even
   if calibration saw only one.
2. Masked tensors, such as scores + mask, and the angles of position embeddings get no range, so
   they stay float. The nodes that compute a flag stay float too.
3. On a target that quantizes masks, flags may be integer, and masked attention scores get the
   ranges of `saturation.py`.
"""

from dataclasses import dataclass, fields

import numpy as np
import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.core.statistics import TensorStatistics
from ptqflow.graph import edit
from ptqflow.quantizer.masks.analysis import Masks, position_angles
from ptqflow.quantizer.masks.saturation import saturable_tensors, saturated_ranges

NO_RANGE = "calibration shows no range for the mask, positions or unvaried input that it reads"


@dataclass(frozen=True, eq=False)
class MaskStatistics(TensorStatistics):
    """Marks a tensor whose producer must stay float."""

    # If true, the tensor's consumers may still quantize it.
    has_range: bool

    @classmethod
    def like(cls, statistics: TensorStatistics, has_range: bool) -> "MaskStatistics":
        copied = {field.name: getattr(statistics, field.name) for field in fields(TensorStatistics)}
        return cls(**copied, has_range=has_range)


def lacks_range(statistics: TensorStatistics | None) -> bool:
    return isinstance(statistics, MaskStatistics) and not statistics.has_range


def with_masks(graph: ir.Graph, statistics: Statistics, target: Target) -> Statistics:
    """Return the statistics that ranges are fitted to. Constant masks may get an entry too."""
    masks, result = Masks(graph, statistics), dict(statistics)
    quantizes_masks = target.capabilities.quantizes_masks
    unbounded = masks.masked | position_angles(graph)
    for name, value in edit.values_of(graph).items():
        if (observed := statistics.get(name)) is None:
            continue
        if value in unbounded:
            result[name] = MaskStatistics.like(observed, has_range=False)
        elif value in masks.flags:
            both = TensorStatistics.of(np.resize(masks.flags[value], _count(observed)))
            result[name] = both if quantizes_masks else MaskStatistics.like(both, has_range=True)
        elif value in masks.unvaried:
            result[name] = MaskStatistics.like(observed, has_range=True)
    if not quantizes_masks:
        return result
    saturable = saturable_tensors(graph)
    for value, (low, high) in saturated_ranges(graph, masks, saturable).items():
        name = edit.name(value)
        # Spread the values evenly, so that no range method clips much.
        values = np.linspace(low, high, _count(statistics.get(name)), dtype=np.float32)
        result[name] = TensorStatistics.of(values)
        if value.producer() and value not in saturable:
            result[name] = MaskStatistics.like(result[name], has_range=True)
    return result


def _count(observed: TensorStatistics | None) -> int:
    """Return the tensor's size. New statistics must keep the size, as predicted times use it."""
    return max(int(observed.size if observed else 0), 2)
