"""`Match`, one occurrence of a pattern, and the helpers with which matchers walk a graph."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit, roles

Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Match:
    input: ir.Value
    # The last node gives the pattern's output.
    nodes: tuple[ir.Node, ...]
    # An elementwise pattern computes factor * function(input).
    function: Function | None = None
    # The Sigmoid or HardSigmoid node, if the pattern is exactly x * gate(x).
    gate: ir.Node | None = None
    factor: float = 1.0
    # The pattern's key in `PATTERNS`.
    name: str = ""

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def is_only_consumer(self) -> bool:
        inside = all(node in self.nodes for node in value_consumers(self.input))
        return inside and not self.input.is_graph_output()


def value_consumers(value: ir.Value) -> list[ir.Node]:
    """Return the consumers that read the tensor's values, and not only its shape."""
    return [node for node in value.consumers() if edit.kind(node) not in roles.SHAPE_OPERATORS]


def next_node(node: ir.Node, *kinds: str) -> ir.Node | None:
    """Return the only consumer of a node's output, if it is of one of these kinds."""
    result, consumers = node.outputs[0], value_consumers(node.outputs[0])
    if len(consumers) != 1 or result.is_graph_output() or consumers[0].graph is not node.graph:
        return None
    return consumers[0] if edit.kind(consumers[0]) in kinds else None
