"""Run a graph a part at a time over many samples, while the parts ahead are still changing."""

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.extract import extract_nodes
from ptqflow.graph.qdq import quantized_type
from ptqflow.runtime.draws import START, first_draw
from ptqflow.runtime.session import MADE_HERE, Arithmetic, Session
from ptqflow.utils.parallel import each
from ptqflow.utils.spool import Slot, Spool

# These run again wherever their results are needed. That keeps the stored tensors 8-bit, keeps
# each integer kernel in one part with its DequantizeLinear nodes, and stores no sequences.
RERUN = frozenset(
    "DequantizeLinear SplitToSequence SequenceConstruct SequenceEmpty SequenceInsert "
    "SequenceErase SequenceMap Optional".split()
)


class Column:
    """One tensor's value for every sample, on disk."""

    def __init__(self) -> None:
        self._spool = Spool()
        self.slots: dict[int, Slot] = {}

    def __setitem__(self, index: int, array: np.ndarray) -> None:
        self.slots[index] = self._spool.append(
            array.astype(str) if array.dtype == object else array
        )

    def __getitem__(self, index: int) -> np.ndarray:
        return self._spool.read(self.slots[index])

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.slots[index].shape for index in range(len(self.slots))]


class Stepper:
    """Runs each node once for each sample, and keeps only the tensors still to be read."""

    def __init__(self, model: ir.Model, samples: Samples, arithmetic: Arithmetic) -> None:
        self._model, self._count, self._arithmetic = model, len(samples), arithmetic
        self._done: set[ir.Node] = set()
        self._columns = {value: Column() for value in model.graph.inputs}
        for index, batch in enumerate(samples):
            for value, column in self._columns.items():
                if value.name == START:
                    column[index] = first_draw(batch.feed)
                else:  # An optional input has its default.
                    given = batch.feed.get(edit.name(value), edit.constant(value))
                    column[index] = np.asarray(given)

    def column(self, value: ir.Value) -> Column:
        """Advance to a value that some node which has not run yet reads."""
        if value in self._columns:
            return self._columns[value]
        return self._run(self._nodes_upstream(value), value)

    def _nodes_upstream(self, value: ir.Value) -> list[ir.Node]:
        """The nodes to run for `value`, each after those that it reads."""
        ordered: dict[ir.Node, None] = {}
        stack = [value.producer()]
        while stack:
            node = stack[-1]
            assert node is not None
            sources = (v.producer() for v in edit.reads(node) if v not in self._columns)
            if waiting := [n for n in sources if n is not None and n not in ordered]:
                stack += waiting
            else:
                ordered[node] = None
                stack.pop()
        # Take a result's quantizer along, so that the kernel fuses and codes are what is stored.
        for node in list(ordered):
            for consumer in node.successors():
                if consumer.op_type == "QuantizeLinear" and not (
                    consumer in self._done or _reruns(consumer)
                ):
                    ordered[consumer] = None
        return list(ordered)

    def _run(self, nodes: list[ir.Node], wanted: ir.Value) -> Column:
        kept = [node for node in nodes if not _reruns(node)]
        self._done.update(kept)
        sources = dict.fromkeys(v for node in nodes for v in edit.reads(node) if v in self._columns)
        results = [v for node in kept for v in node.outputs if self._is_awaited(v)]
        outputs = list(dict.fromkeys([*results, wanted]))
        part = extract_nodes(self._model, nodes, list(sources), outputs)
        for source, port in zip(sources, part.graph.inputs, strict=True):
            _declare(port, self._columns[source])
        part.metadata_props[MADE_HERE] = ""
        session = Session(part, arithmetic=self._arithmetic)
        columns = {edit.name(value): Column() for value in outputs}

        def advance(index: int) -> None:
            feed = {edit.name(value): self._columns[value][index] for value in sources}
            for name, array in session.run(feed).items():
                columns[name][index] = array

        each(advance, range(self._count))
        self._columns |= {value: columns[edit.name(value)] for value in results}
        self._columns = {v: c for v, c in self._columns.items() if self._is_awaited(v)}
        return columns[edit.name(wanted)]

    def _is_awaited(self, value: ir.Value) -> bool:
        for consumer in map(self._outermost, value.consumers()):
            if _reruns(consumer):
                if any(map(self._is_awaited, consumer.outputs)):
                    return True
            elif consumer not in self._done:
                return True
        return False

    def _outermost(self, node: ir.Node) -> ir.Node:
        """The node of the main graph that is, or holds, this one."""
        if node.graph is self._model.graph:
            return node
        return next(
            outer
            for outer in self._model.graph
            if any(node in subgraph.all_nodes() for subgraph in edit.subgraphs(outer))
        )


def _reruns(node: ir.Node) -> bool:
    """ONNX Runtime takes no float8 from numpy, so those codes are not stored either."""
    if node.op_type == "QuantizeLinear":
        return quantized_type(node) == ir.DataType.FLOAT8E4M3FN
    return node.op_type in RERUN


def _declare(port: ir.Value, column: Column) -> None:
    port.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(column.slots[0].dtype)))
    ranks = {len(shape) for shape in column.shapes}
    port.shape = ir.Shape([None] * ranks.pop()) if len(ranks) == 1 else None
