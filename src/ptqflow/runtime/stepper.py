"""Run a graph over all samples a few nodes at a time, so that layers can be refitted in order.

Between two calls of `advance_to`, the caller may rewrite the nodes that have not run yet.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.extract import extract_nodes
from ptqflow.graph.qdq import quantized_type
from ptqflow.runtime.draws import START, first_draw
from ptqflow.runtime.session import QUANTIZED_KEY, Arithmetic, Session
from ptqflow.utils.parallel import each
from ptqflow.utils.spool import Slot, Spool

# These operators' outputs are never stored, but recomputed whenever needed. For DequantizeLinear,
# that keeps stored tensors 8-bit and lets it fuse with its layer. Sequences cannot be stored.
RERUN = frozenset(
    "DequantizeLinear SplitToSequence SequenceConstruct SequenceEmpty SequenceInsert "
    "SequenceErase SequenceMap Optional".split()
)


class StoredTensor:
    """One tensor's value in every batch, on disk."""

    def __init__(self) -> None:
        self._spool = Spool()
        self.slots: dict[int, Slot] = {}

    def __setitem__(self, index: int, array: np.ndarray) -> None:
        array = array.astype(str) if array.dtype == object else array
        self.slots[index] = self._spool.append(array)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._spool.read(self.slots[index])

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.slots[index].shape for index in range(len(self.slots))]


class Stepper:
    """Runs the graph in parts, and stores only the tensors that later nodes will read."""

    def __init__(self, model: ir.Model, samples: Samples, arithmetic: Arithmetic) -> None:
        self._model, self._count, self._arithmetic = model, len(samples), arithmetic
        self._done: set[ir.Node] = set()
        # For a node in a subgraph, the main graph's node that contains it.
        subgraphs = [(node, graph) for node in model.graph for graph in edit.subgraphs(node)]
        self._containers = {inner: node for node, graph in subgraphs for inner in graph.all_nodes()}
        self._stored = {value: StoredTensor() for value in model.graph.inputs}
        for index, batch in enumerate(samples):
            for value, tensor in self._stored.items():
                # An optional input that is not fed takes its default.
                default = first_draw(batch.feed) if value.name == START else edit.constant(value)
                tensor[index] = np.asarray(batch.feed.get(edit.name(value), default))

    def advance_to(self, value: ir.Value) -> StoredTensor:
        """Compute `value` for all batches. At least one of its consumers must not have run yet."""
        return self._stored[value] if value in self._stored else self._run(value)

    def _nodes_upstream(self, value: ir.Value) -> list[ir.Node]:
        """The nodes to run for `value`, in topological order."""
        ordered: dict[ir.Node, None] = {}
        stack = [value.producer()]
        while stack:
            node = stack[-1]
            assert node is not None
            sources = (v.producer() for v in edit.reads(node) if v not in self._stored)
            if waiting := [n for n in sources if n is not None and n not in ordered]:
                stack += waiting
            else:
                ordered[node] = None
                stack.pop()
        # Include each output's QuantizeLinear, so that integer kernels fuse and 8 bits are stored.
        for node in list(ordered):
            for consumer in node.successors():
                is_pending = consumer not in self._done and not _reruns(consumer)
                if consumer.op_type == "QuantizeLinear" and is_pending:
                    ordered[consumer] = None
        return list(ordered)

    def _run(self, wanted: ir.Value) -> StoredTensor:
        nodes = self._nodes_upstream(wanted)
        kept = [node for node in nodes if not _reruns(node)]
        self._done.update(kept)
        sources = dict.fromkeys(v for node in nodes for v in edit.reads(node) if v in self._stored)
        results = [v for node in kept for v in node.outputs if self._is_still_needed(v)]
        outputs = list(dict.fromkeys([*results, wanted]))
        part = extract_nodes(self._model, nodes, list(sources), outputs)
        for source, port in zip(sources, part.graph.inputs, strict=True):
            stored = self._stored[source]
            port.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(stored.slots[0].dtype)))
            ranks = {len(shape) for shape in stored.shapes}
            port.shape = ir.Shape([None] * ranks.pop()) if len(ranks) == 1 else None
        part.metadata_props[QUANTIZED_KEY] = ""  # So that a failure is not blamed on the data.
        session = Session(part, arithmetic=self._arithmetic)
        computed = {edit.name(value): StoredTensor() for value in outputs}

        def run_batch(index: int) -> None:
            feed = {edit.name(value): self._stored[value][index] for value in sources}
            for name, array in session.run(feed).items():
                computed[name][index] = array

        each(run_batch, range(self._count))
        self._stored |= {value: computed[edit.name(value)] for value in results}
        self._stored = {v: stored for v, stored in self._stored.items() if self._is_still_needed(v)}
        return computed[edit.name(wanted)]

    def _is_still_needed(self, value: ir.Value) -> bool:
        consumers = [self._containers.get(node, node) for node in value.consumers()]
        if any(not _reruns(node) and node not in self._done for node in consumers):
            return True
        return any(self._is_still_needed(v) for n in consumers if _reruns(n) for v in n.outputs)


def _reruns(node: ir.Node) -> bool:
    """Whether the node's outputs are recomputed, not stored. NumPy cannot feed float8."""
    if node.op_type == "QuantizeLinear":
        return quantized_type(node) == ir.DataType.FLOAT8E4M3FN
    return node.op_type in RERUN
