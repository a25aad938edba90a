"""The nodes that the user's include and exclude lists rule out."""

from fnmatch import fnmatchcase

import onnx
import onnx_ir as ir

from ptqflow.base.errors import InputError, listing
from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED
from ptqflow.planning.options import QuantizeOptions


def ruled_out(graph: ir.Graph, options: QuantizeOptions) -> dict[str, str]:
    """The reason, by node name. `include` chooses among layers: the nodes between follow them."""
    reasons = {}
    if options.include:
        included = _matching(graph, options.include, "include")
        layers = (edit.name(node) for node in graph if edit.kind(node) in WEIGHTED)
        reasons = {name: "not in quantize.include" for name in layers if name not in included}
    excluded = _matching(graph, options.exclude, "exclude")
    return reasons | dict.fromkeys(excluded, "in quantize.exclude")


def _matching(graph: ir.Graph, entries: tuple[str, ...], key: str) -> set[str]:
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
                f"quantize.{key} has {entry!r}, which matches no node once constants are folded.\n"
                f"Valid values: an operator ({listing(sorted({n.op_type for n in graph}), 20)}) "
                f"or a name or pattern ({listing(layers, 3)})."
            )
        found |= matches
    return found
