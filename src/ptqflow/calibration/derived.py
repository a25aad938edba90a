"""Compute one run's statistics. A Relu's, a reshape's or a Concat's follow from its inputs'.

That saves fetching those tensors from ONNX Runtime and counting them into histograms.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.core.statistics import TensorStatistics
from ptqflow.data.samples import Arrays
from ptqflow.graph import edit, roles

# These output exactly the values of their data inputs.
REARRANGING = frozenset({"Concat", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


class Summarizer:
    """Maps the arrays of the `fetched` tensors to the statistics of all the `wanted` ones."""

    def __init__(self, graph: ir.Graph, wanted: Sequence[str]) -> None:
        # By the input of a Relu or Relu6: its output, and its upper limit.
        self._relus: dict[str, tuple[str, float]] = {}
        # By the output of a rearranging node, in running order: its inputs.
        self._rearranged: dict[str, list[str]] = {}
        known, fetched = set(wanted), dict.fromkeys(wanted)
        for node in graph:
            output = edit.name(node.outputs[0])
            sources = node.inputs if edit.kind(node) == "Concat" else node.inputs[:1]
            inputs = [edit.name(source) for source in sources if source is not None]
            if not inputs or not known.issuperset([output, *inputs]):
                continue
            x, bounds = inputs[0], roles.clamp_bounds(node)
            if edit.kind(node) in REARRANGING:
                self._rearranged[output] = inputs
            elif bounds and bounds[0] == 0 < bounds[1] and x in fetched and x not in self._relus:
                self._relus[x] = output, bounds[1]
            else:
                continue
            del fetched[output]
        self.fetched = list(fetched)

    def __call__(self, arrays: Arrays) -> Statistics:
        statistics: Statistics = {}
        for name in self.fetched:
            if (array := arrays.get(name)) is None or array.dtype != np.float32:
                continue
            if name in self._relus:
                output, ceiling = self._relus[name]
                statistics[name], statistics[output] = TensorStatistics.around_relu(array, ceiling)
            else:
                statistics[name] = TensorStatistics.of(array)
        for output, inputs in self._rearranged.items():
            if all(name in statistics for name in inputs):
                statistics[output] = TensorStatistics.joined([statistics[name] for name in inputs])
        return statistics
