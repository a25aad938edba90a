"""Helpers that query nodes and values, and the `Editor` that changes a graph."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from ptqflow.graph.storage import TensorStore

Inputs = Sequence[ir.Value | None]


def kind(node: ir.Node | None) -> str:
    """Return the operator type, prefixed with its domain unless that is the standard one."""
    if node is None:
        return ""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def name(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Return an input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def producer(value: ir.Value) -> ir.Node:
    """Return the producer of a value that is known to have one."""
    node = value.producer()
    assert node is not None
    return node


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """Return an input that the node may leave out."""
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, key: str, default: Any = None) -> Any:
    return node.attributes[key].value if key in node.attributes else default


def constant(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def is_constant(value: ir.Value) -> bool:
    """Tell whether the value is an initializer or, before normalization, a Constant's output."""
    return ir.convenience.get_const_tensor(value) is not None


def scalar(value: ir.Value | None) -> float | None:
    """Return the number in a constant of one element, and None for any other value."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return float(value.const_value.numpy().item())


def activations(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are not constants."""
    return [value for value in node.inputs if value is not None and value.const_value is None]


def constants(node: ir.Node) -> list[np.ndarray]:
    return [array for array in map(constant, node.inputs) if array is not None]


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is value else 0)


def only_consumer(value: ir.Value) -> ir.Node | None:
    """Return the value's single consumer, unless a subgraph or a graph output uses the value."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for entry in node.attributes.values():
        if entry.type == ir.AttributeType.GRAPH:
            yield entry.as_graph()
        elif entry.type == ir.AttributeType.GRAPHS:
            yield from entry.as_graphs()


def reads(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and the outer values that its subgraphs use."""
    captured = (value for subgraph in subgraphs(node) for value in outer_values(subgraph))
    return [value for value in dict.fromkeys((*node.inputs, *captured)) if value is not None]


def outer_values(subgraph: ir.Graph) -> list[ir.Value]:
    """Return the values that a subgraph reads from the enclosing graphs, constants included."""
    values = (value for node in subgraph for value in reads(node))
    return [v for v in dict.fromkeys((*values, *subgraph.outputs)) if v.graph is not subgraph]


def values_of(graph: ir.Graph) -> dict[str, ir.Value]:
    """Return the graph's inputs and node outputs by name, in execution order."""
    results = (value for node in graph for value in node.outputs)
    return {value.name: value for value in (*graph.inputs, *results) if value.name}


class Editor:
    """Changes a model's main graph or one subgraph, and gives all that it adds a unique name.

    A new name is the caller's `hint`, with a number appended if the hint is taken. Saved plans
    refer to nodes and tensors by these names, so changing the scheme would break them.
    """

    def __init__(self, model: ir.Model, subgraph: ir.Graph | None = None) -> None:
        self.graph = model.graph if subgraph is None else subgraph
        self._store = TensorStore(self.graph)
        # Maps each name in use to its last numeric suffix: {"bias": 2} once "bias_2" exists.
        self._taken: dict[str, int] = {}
        for graph in model.graphs():
            self._taken |= dict.fromkeys([*values_of(graph), *graph.initializers], 1)
            self._taken |= dict.fromkeys(map(name, graph), 1)

    def fresh(self, hint: str) -> str:
        """Reserve and return an unused name: the hint itself, or the hint with a number."""
        chosen = hint
        while chosen in self._taken:
            self._taken[hint] += 1
            chosen = f"{hint}_{self._taken[hint]}"
        self._taken[chosen] = 1
        return chosen

    def constant(self, hint: str, array: ArrayLike) -> ir.Value:
        label = self.fresh(hint)
        tensor = self._store.tensor(np.asarray(array, order="C"), label)
        value = ir.val(label, tensor.dtype, np.shape(array), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def insert(
        self,
        before: ir.Node | None,
        op_type: str,
        inputs: Inputs,
        hint: str,
        num_outputs: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """Add a node before `before`, or at the end of the graph if that is None."""
        outputs = [ir.val(self.fresh(hint)) for _ in range(num_outputs)]
        label = self.fresh(f"{name(outputs[0])}/{op_type}")
        node = ir.node(op_type, inputs, attributes, outputs=outputs, name=label)
        if before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(before, node)
        return node

    def apply(
        self, before: ir.Node | None, op_type: str, inputs: Inputs, hint: str, **attributes: Any
    ) -> ir.Value:
        """Like `insert`, but return the new node's output."""
        return self.insert(before, op_type, inputs, hint, **attributes).outputs[0]

    def append_to(
        self, value: ir.Value, op_type: str, inputs: Inputs, hint: str, **attributes: Any
    ) -> ir.Value:
        """Add a node that reads `value` and `inputs`, right after the producer of `value`."""
        node = self.insert(self.graph[0], op_type, [value, *inputs], hint, **attributes)
        if (source := value.producer()) is not None:
            self.graph.insert_after(source, node)
        return node.outputs[0]

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        """Rewire one input, and drop the former input if it is a constant that is now unused."""
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        former = node.inputs[index]
        node.replace_input_with(index, value)
        self.drop_if_unused(former)

    def set_constant(self, node: ir.Node, index: int, array: ArrayLike, hint: str) -> None:
        """Give a node a new constant input. Other nodes that share the old constant keep it."""
        former = optional(node, index)
        if former is not None and former.is_initializer() and only_consumer(former) is node:
            former.const_value = self._store.tensor(np.asarray(array, order="C"), former.name)
            former.shape = ir.Shape(np.shape(array))
        else:
            self.set_input(node, index, self.constant(hint, array))

    def substitute(self, old: ir.Value, new: ir.Value, except_in: Iterable[ir.Node] = ()) -> None:
        """Replace all uses of `old` by `new`. A graph output keeps its name."""
        skipped = set(except_in)
        for use in list(old.uses()):
            if use.node not in skipped:
                use.node.replace_input_with(use.idx, new)
        if old.is_graph_output():
            new.name, old.name = old.name, self.fresh(f"{old.name}_inner")
            new.type, new.shape = old.type, old.shape
            for index, output in enumerate(self.graph.outputs):
                if output is old:
                    self.graph.outputs[index] = new

    def bypass(self, node: ir.Node, value: ir.Value) -> None:
        """Remove a node, and let its consumers read `value` instead."""
        self.substitute(node.outputs[0], value)
        self.remove(node)

    def remove(self, node: ir.Node) -> None:
        inputs = set(node.inputs)
        self.graph.remove(node, safe=True)
        for value in inputs:
            self.drop_if_unused(value)

    def drop_if_unused(self, value: ir.Value | None) -> None:
        if value is None or value.uses() or value.is_graph_output():
            return
        if self.graph.initializers.get(name(value)) is value:
            del self.graph.initializers[name(value)]


def rename_repeated_tensors(model: ir.Model) -> None:
    """Rename tensors that share a name, since onnx-ir assigns inferred shapes by name."""
    editor, taken = Editor(model), set()
    for graph in model.graphs():
        for value in dict.fromkeys([*graph.initializers.values(), *values_of(graph).values()]):
            if value.name in taken:
                value.name = editor.fresh(name(value))
            taken.add(value.name)
