"""Resolve the settings quantize.include, exclude and operators for each node of a graph."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import onnx
import onnx_ir as ir

from ptqflow.backends.backend import Quantizers
from ptqflow.backends.target import Target
from ptqflow.core.options import OperatorOptions, QuantizeOptions
from ptqflow.graph import edit
from ptqflow.graph.constants import RECURRENT, constants_of
from ptqflow.graph.front_end import front_end_nodes
from ptqflow.graph.geometry import coordinate_nodes
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.graph.metadata import module_paths, titles
from ptqflow.graph.subgraphs import Subgraph
from ptqflow.graph.ties import tied_layers
from ptqflow.transforms.cleanup import FORMER_OPERATOR, names_of
from ptqflow.utils.errors import InputError, listing

# The bit width of each node's weights, 4 or 8, by node name. It overrides quantize.weight_dtype.
Bits = Mapping[str, int]


class NodeSettings:
    """The user's settings, resolved for one graph that is quantized for one target."""

    def __init__(self, graph: ir.Graph, target: Target, options: QuantizeOptions) -> None:
        self.graph, self.target, self.general = graph, target, options
        self._included = matching(graph, options.include, "quantize.include")
        self._entries = [
            (entry, matching(graph, [entry.match], "quantize.operators"))
            for entry in options.operators
        ]

    def options(self, *nodes: ir.Node | None) -> QuantizeOptions:
        """Apply each entry of quantize.operators that matches one of the nodes. Later ones win."""
        return self.general.changed_by(self._entries_for(nodes))

    def options_with_bits(self, node: ir.Node, bits: int | None) -> QuantizeOptions:
        options = self.options(node)
        if bits is None or (bits == 4) == options.has_narrow_weights:
            return options
        if bits == 4:
            return replace(options, weight_dtype="int4")
        return replace(options, weight_dtype="int8", block_size=None)

    def is_fixed(self, node: ir.Node) -> bool:
        """Tell whether the user chose this node's precision, so the solver must not change it."""
        return self.has_own_mode(node) or self.options(node).has_wide_activations

    def has_own_mode(self, node: ir.Node) -> bool:
        return any(entry.mode not in (None, "auto") for entry in self._entries_for([node]))

    def has_own_weights(self, node: ir.Node) -> bool:
        return any(entry.weight_dtype or entry.block_size for entry in self._entries_for([node]))

    def allows_16_bits(self, node: ir.Node) -> bool:
        return "integer16" in self.target.static_precisions(self.options(node))

    def is_included(self, node: ir.Node) -> bool:
        return not self.general.include or node.name in self._included

    @functools.cached_property
    def quantizers(self) -> dict[ir.Node, Quantizers]:
        return self.target.backend.quantizers(self.graph)

    @functools.cached_property
    def coordinates(self) -> dict[str, str]:
        """Map each node that decodes box coordinates to the reason why it cannot run in 8 bits."""
        nodes = filter(self._may_stay_float, coordinate_nodes(self.graph))
        return dict.fromkeys(sorted(map(edit.name, nodes)), "it computes coordinates")

    @functools.cached_property
    def front_end(self) -> set[ir.Node]:
        """The nodes that carry a signal's level, which no static range can cover."""
        return set(filter(self._may_stay_float, front_end_nodes(self.graph)))

    def ruled_out(self) -> dict[str, str]:
        """Map the name of each node that must stay float to the reason."""
        return self.coordinates | self.excluded()

    def excluded(self) -> dict[str, str]:
        """Map each node that the user excluded, and each layer not in `include`, to the reason."""
        excluded, reasons = matching(self.graph, self.general.exclude, "quantize.exclude"), {}
        for node in self.graph:
            if node.name in excluded:
                reasons[edit.name(node)] = "in quantize.exclude"
            elif edit.kind(node) in (*WEIGHTED, *RECURRENT) and not self.is_included(node):
                reasons[edit.name(node)] = "not in quantize.include"
        return reasons

    @functools.cached_property
    def ties(self) -> dict[ir.Node, Layer]:
        """Map each Gather of a tied embedding to the layer whose weights are the same table."""
        return tied_layers(self.graph) if self.target.capabilities.stores_constants else {}

    def default_bits(self) -> dict[str, int]:
        """Keep embeddings and other large constants at 8 bits, unless the user sets their type.

        Refinement cannot compensate their error, and 4 bits would not make them faster.
        """
        nodes = [*constants_of(self.graph), *(layer.node for layer in self.ties.values())]
        return {edit.name(node): 8 for node in nodes if not self.has_own_weights(node)}

    def uses_block_kernels(self) -> bool:
        """Whether to use MatMulNBits: for blocked weights, or for a language model in mode weights.

        A model with an embedding table counts as a language model. Other models in mode weights
        avoid MatMulNBits, because it quantizes its inputs. A size budget also turns it on.
        """
        if not self.target.capabilities.has_block_kernel:
            return False
        options = self.general
        variants = (options, *(options.changed_by([entry]) for entry in options.operators))
        if options.budget_mb or any(variant.block for variant in variants):
            return True
        has_embeddings = any(first.is_table for first, *_ in constants_of(self.graph).values())
        return has_embeddings and options.mode == "weights"

    def _may_stay_float(self, node: ir.Node) -> bool:
        return not (self.has_own_mode(node) or self.target.capabilities.integers_only)

    def _entries_for(self, nodes: Iterable[ir.Node | None]) -> list[OperatorOptions]:
        names = {edit.name(node) for node in nodes if node is not None}
        return [entry for entry, matches in self._entries if matches & names]


def matching(graph: ir.Graph, entries: Iterable[str], key: str) -> set[str]:
    """Resolve operator types, node names, module paths and patterns to the names of nodes."""
    names = set()
    for entry in entries:
        matches = matches_in(graph, entry)
        # Accept an ONNX operator that this model lacks, since settings may serve several models.
        if not matches and not onnx.defs.has(entry):
            title_of = titles(graph)
            layers = (title_of.get(edit.name(n), n.name) for n in graph if edit.kind(n) in WEIGHTED)
            raise InputError(
                f"{key} has {entry!r}, which matches no node once constants are folded.\n"
                f"Valid values: an operator ({listing(sorted({n.op_type for n in graph}), 20)}) "
                f"or a name, module path or pattern ({listing(layers, 3)})."
            )
        names |= matches
    return names


def options_inside(subgraph: Subgraph, options: QuantizeOptions) -> QuantizeOptions | None:
    """Return the settings for quantizing a subgraph as a model, or None if it is left out.

    An entry that matches the subgraph's If, Loop or Scan applies to every node inside.
    """
    # Match in the outer graph. Inside one branch, the exact name of a node in another branch would
    # match nothing, and then be tried as a glob pattern.
    outer, members = subgraph.node.graph, set(map(edit.name, subgraph.graph.all_nodes()))
    assert outer is not None
    matches = functools.cache(lambda entry: matches_in(outer, entry))

    def inside(entries: Iterable[str]) -> tuple[str, ...]:
        return tuple(entry for entry in entries if matches(entry) & members)

    def matches_parent(entries: Iterable[str]) -> bool:
        return any(subgraph.node.name in matches(entry) for entry in entries)

    includes_all = not options.include or matches_parent(options.include)
    if matches_parent(options.exclude) or not (includes_all or inside(options.include)):
        return None
    operators = tuple(
        replace(entry, match="*") if matches_parent([entry.match]) else entry
        for entry in options.operators
        if matches_parent([entry.match]) or inside([entry.match])
    )
    include = () if includes_all else inside(options.include)
    return replace(options, include=include, exclude=inside(options.exclude), operators=operators)


def entry_for(name: str) -> str:
    """Return the settings entry that selects the node `name`.

    A node named MatMul gets the pattern [M]atMul, since the entry MatMul selects every MatMul.
    """
    return f"[{name[0]}]{name[1:]}" if name.isalpha() and name[0].isupper() else name


def matches_in(graph: ir.Graph, entry: str) -> set[str]:
    """Find the nodes that an entry selects. Of the four ways to match, the first with hits wins."""
    nodes = list(graph.all_nodes())
    matches = (
        [node for node in nodes if entry in (*names_of(node), *_operator_types(node))]
        or [node for node in nodes if any(fnmatchcase(name, entry) for name in names_of(node))]
        or [node for node in nodes if entry in module_paths(node)]
        or [node for node in nodes if any(fnmatchcase(path, entry) for path in module_paths(node))]
    )
    return set(map(edit.name, matches))


def _operator_types(node: ir.Node) -> tuple[str, str]:
    return node.op_type, node.metadata_props.get(FORMER_OPERATOR, node.op_type)
