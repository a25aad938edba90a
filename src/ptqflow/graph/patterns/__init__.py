"""Recognize groups of nodes that compute one known function, such as GELU or attention.

Each matcher in `PATTERNS` takes a node, and returns the `Match` that begins there, if any. Nothing
is rewritten.
"""

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from ptqflow.graph.patterns import activations, attention, layer_norm
from ptqflow.graph.patterns.match import Match

# The first match wins. GELU comes first, or QuickGelu, x * sigmoid(1.702 * x), would match as SiLU.
PATTERNS: dict[str, Callable[[ir.Node], Match | None]] = {
    "GELU": activations.gelu,
    "SiLU": activations.silu,
    "hard-swish": activations.hard_swish,
    "LayerNorm": layer_norm.layer_norm,
    "attention": attention.attention,
}


def find_patterns(graph: ir.Graph) -> list[Match]:
    """Return the matches in execution order. No node is in two of them."""
    matches: list[Match] = []
    taken: set[ir.Node] = set()
    for node in graph:
        if node not in taken and (match := _match(node)) and taken.isdisjoint(match.nodes):
            matches.append(match)
            taken.update(match.nodes)
    return matches


def pattern_reading(value: ir.Value) -> Match | None:
    """Return the pattern whose input is `value`, if no other node reads more than its shape."""
    matches = filter(None, map(_match, value.consumers()))
    return next((m for m in matches if m.input is value and m.is_only_consumer), None)


def _match(node: ir.Node) -> Match | None:
    for name, matcher in PATTERNS.items():
        if match := matcher(node):
            return replace(match, name=name)
    return None
