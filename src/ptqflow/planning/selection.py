"""What the user's include, exclude and operators lists say about each node."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import onnx
import onnx_ir as ir

from ptqflow.base.errors import InputError, listing
from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED
from ptqflow.planning.options import OperatorOptions, QuantizeOptions


class Selection:
    def __init__(self, graph: ir.Graph, options: QuantizeOptions) -> None:
        self.general, self._graph = options, graph
        self._entries = [
            (entry, matching(graph, [entry.match], "quantize.operators"))
            for entry in options.operators
        ]

    def options(self, *nodes: ir.Node | None) -> QuantizeOptions:
        """With the changes of each entry that matches one of the nodes. Later entries win."""
        return self.general.changed_by(self._entries_for(nodes))

    def is_fixed(self, node: ir.Node) -> bool:
        """Whether the user chose this node's precision, so that no estimate may overrule it."""
        return self.has_own_mode(node) or self.options(node).has_wide_activations

    def has_own_mode(self, node: ir.Node) -> bool:
        return any(entry.mode not in (None, "auto") for entry in self._entries_for([node]))

    def ruled_out(self) -> dict[str, str]:
        """The reason, by node name. `include` chooses among layers: the nodes between follow."""
        graph, reasons = self._graph, {}
        if self.general.include:
            included = matching(graph, self.general.include, "quantize.include")
            layers = (edit.name(n) for n in graph if edit.kind(n) in (*WEIGHTED, "LSTM"))
            reasons = {name: "not in quantize.include" for name in layers if name not in included}
        excluded = matching(graph, self.general.exclude, "quantize.exclude")
        return reasons | dict.fromkeys(excluded, "in quantize.exclude")

    def _entries_for(self, nodes: Iterable[ir.Node | None]) -> list[OperatorOptions]:
        names = {edit.name(node) for node in nodes if node is not None}
        return [entry for entry, matches in self._entries if matches & names]


def matching(graph: ir.Graph, entries: Iterable[str], key: str) -> set[str]:
    """The names of the nodes that operator types, names or patterns stand for."""
    names, found = [edit.name(node) for node in graph], set()
    for entry in entries:
        matches = {
            name
            for name, node in zip(names, graph, strict=True)
            if entry in (name, node.op_type) or fnmatchcase(name, entry)
        }
        # A general list may name operators that this model lacks.
        if not matches and not onnx.defs.has(entry):
            layers = (node.name for node in graph if edit.kind(node) in WEIGHTED)
            raise InputError(
                f"{key} has {entry!r}, which matches no node once constants are folded.\n"
                f"Valid values: an operator ({listing(sorted({n.op_type for n in graph}), 20)}) "
                f"or a name or pattern ({listing(layers, 3)})."
            )
        found |= matches
    return found
