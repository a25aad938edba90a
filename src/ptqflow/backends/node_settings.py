"""What the user's include, exclude and operators lists say about each node."""

import dataclasses
import functools
from collections.abc import Iterable
from fnmatch import fnmatchcase

import onnx
import onnx_ir as ir

from ptqflow.core.options import OperatorOptions, QuantizeOptions
from ptqflow.graph import edit
from ptqflow.graph.constants import RECURRENT
from ptqflow.graph.geometry import coordinate_nodes
from ptqflow.graph.layer import WEIGHTED
from ptqflow.graph.metadata import module_paths, titles
from ptqflow.graph.subgraphs import Subgraph
from ptqflow.transforms.names import EXPORTED_NAME, FORMER_OPERATOR
from ptqflow.utils.errors import InputError, listing


class NodeSettings:
    def __init__(self, graph: ir.Graph, options: QuantizeOptions) -> None:
        self.general, self._graph = options, graph
        self._included = matching(graph, options.include, "quantize.include")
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

    def has_own_weights(self, node: ir.Node) -> bool:
        return any(entry.weight_dtype or entry.block_size for entry in self._entries_for([node]))

    def is_included(self, node: ir.Node) -> bool:
        return not self.general.include or node.name in self._included

    @functools.cached_property
    def coordinates(self) -> dict[str, str]:
        """The nodes for which 8 bits are too coarse, unless the user gives them a mode."""
        nodes = (node for node in coordinate_nodes(self._graph) if not self.has_own_mode(node))
        return dict.fromkeys(sorted(map(edit.name, nodes)), "it computes coordinates")

    def ruled_out(self) -> dict[str, str]:
        """Why each node that must stay float does so, by name."""
        return self.coordinates | self.excluded()

    def excluded(self) -> dict[str, str]:
        """Those that the user leaves out. `include` chooses among layers, and the rest follow."""
        graph, reasons = self._graph, {}
        if self.general.include:
            layers = (n for n in graph if edit.kind(n) in (*WEIGHTED, *RECURRENT))
            reasons = {
                edit.name(n): "not in quantize.include" for n in layers if not self.is_included(n)
            }
        excluded = matching(graph, self.general.exclude, "quantize.exclude")
        return reasons | {n: "in quantize.exclude" for n in map(edit.name, graph) if n in excluded}

    def _entries_for(self, nodes: Iterable[ir.Node | None]) -> list[OperatorOptions]:
        names = {edit.name(node) for node in nodes if node is not None}
        return [entry for entry, matches in self._entries if matches & names]


def matching(graph: ir.Graph, entries: Iterable[str], key: str) -> set[str]:
    """The names of the nodes that operator types, names, module paths or patterns stand for."""
    found = set()
    for entry in entries:
        matches = _matches(graph, entry)
        # A general list may name operators that this model lacks.
        if not matches and not onnx.defs.has(entry):
            named = titles(graph)
            layers = (
                named.get(edit.name(node), node.name)
                for node in graph
                if edit.kind(node) in WEIGHTED
            )
            raise InputError(
                f"{key} has {entry!r}, which matches no node once constants are folded.\n"
                f"Valid values: an operator ({listing(sorted({n.op_type for n in graph}), 20)}) "
                f"or a name, module path or pattern ({listing(layers, 3)})."
            )
        found |= matches
    return found


def options_inside(subgraph: Subgraph, options: QuantizeOptions) -> QuantizeOptions | None:
    """Those for a body on its own, or None if it is left out. What names its node names it all."""
    # Matched in the outer graph, where a name from another branch is known not to be a pattern.
    outer, members = subgraph.node.graph, set(map(edit.name, subgraph.graph.all_nodes()))
    assert outer is not None
    matches = functools.cache(lambda entry: _matches(outer, entry))

    def inside(entries: Iterable[str]) -> tuple[str, ...]:
        return tuple(entry for entry in entries if matches(entry) & members)

    def is_named(entries: Iterable[str]) -> bool:
        return any(subgraph.node.name in matches(entry) for entry in entries)

    is_whole = not options.include or is_named(options.include)
    if is_named(options.exclude) or not (is_whole or inside(options.include)):
        return None
    operators = tuple(
        dataclasses.replace(entry, match="*") if is_named([entry.match]) else entry
        for entry in options.operators
        if is_named([entry.match]) or inside([entry.match])
    )
    include = () if is_whole else inside(options.include)
    return dataclasses.replace(
        options, include=include, exclude=inside(options.exclude), operators=operators
    )


def entry_for(name: str) -> str:
    """The entry that selects this node alone, also if it is named like an operator type."""
    return f"[{name[0]}]{name[1:]}" if name.isalpha() and name[0].isupper() else name


def _matches(graph: ir.Graph, entry: str) -> set[str]:
    """An entry is a pattern only if nothing has exactly that name. Module paths come last."""
    nodes = list(graph.all_nodes())
    found = (
        [node for node in nodes if entry in (*_names(node), *_operator_types(node))]
        or [node for node in nodes if any(fnmatchcase(name, entry) for name in _names(node))]
        or [node for node in nodes if entry in module_paths(node)]
        or [node for node in nodes if any(fnmatchcase(path, entry) for path in module_paths(node))]
    )
    return set(map(edit.name, found))


def _names(node: ir.Node) -> tuple[str, str]:
    return edit.name(node), node.metadata_props.get(EXPORTED_NAME, edit.name(node))


def _operator_types(node: ir.Node) -> tuple[str, str]:
    return node.op_type, node.metadata_props.get(FORMER_OPERATOR, node.op_type)
