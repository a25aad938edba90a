"""Statistics that follow from other tensors', so that the model need not give out every one."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.core.statistics import TensorStatistics
from ptqflow.data.samples import Arrays
from ptqflow.graph import edit, roles

# Their result holds just the values of their data inputs.
REARRANGING = frozenset({"Concat", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


class Summarizer:
    """Gives one run's statistics of the `wanted` tensors, from the arrays of those in `read`."""

    def __init__(self, graph: ir.Graph, wanted: Sequence[str]) -> None:
        # By the input: the result, and a Relu's upper limit.
        self._rectified: dict[str, tuple[str, float]] = {}
        # By the result, in running order.
        self._parts: dict[str, list[str]] = {}
        known, read = set(wanted), dict.fromkeys(wanted)
        for node in graph:
            result = edit.name(node.outputs[0])
            sources = node.inputs if edit.kind(node) == "Concat" else node.inputs[:1]
            names = [edit.name(source) for source in sources if source is not None]
            if not names or not known.issuperset([result, *names]):
                continue
            x, bounds = names[0], roles.clamp_bounds(node)
            if edit.kind(node) in REARRANGING:
                self._parts[result] = names
            elif bounds and bounds[0] == 0 < bounds[1] and x in read and x not in self._rectified:
                self._rectified[x] = result, bounds[1]
            else:
                continue
            del read[result]
        self.read = list(read)

    def __call__(self, arrays: Arrays) -> Statistics:
        found: Statistics = {}
        for name in self.read:
            if (array := arrays.get(name)) is None or array.dtype != np.float32:
                continue
            if name in self._rectified:
                result, ceiling = self._rectified[name]
                found[name], found[result] = TensorStatistics.around_relu(array, ceiling)
            else:
                found[name] = TensorStatistics.of(array)
        for result, names in self._parts.items():
            if all(name in found for name in names):
                found[result] = TensorStatistics.joined([found[name] for name in names])
        return found
