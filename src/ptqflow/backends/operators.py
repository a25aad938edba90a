"""A target's operator table: what it runs on integers, what it fuses, and what it lacks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import onnx_ir as ir

from ptqflow.graph.layer import WEIGHTED
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.patterns.match import Match


class PatternRule(Enum):
    """How a target runs a pattern of several nodes, such as GELU or LayerNorm."""

    # Each node is treated as if it stood alone.
    BY_OPERATOR = auto()
    # As BY_OPERATOR, but the input and output scales of a SiLU or hard-swish are fitted together.
    ALIGNED = auto()
    # As BY_OPERATOR if every node has an integer kernel. Otherwise all nodes stay float.
    ALL_OR_NONE = auto()
    # One kernel runs the pattern, so its nodes share a precision and have no Q/DQ between them.
    FUSED = auto()
    FLOAT = auto()


RuleByMatch = Callable[[Match], PatternRule]


@dataclass(frozen=True, kw_only=True)
class Operators:
    # The layer types, such as Conv, that have integer kernels.
    layers: frozenset[str] = frozenset(WEIGHTED)
    # The operators without weights that have integer kernels. Do not list Relu, Clip, or operators
    # that only move values, such as Reshape and MaxPool, since they need no kernel of their own.
    kernels: frozenset[str]
    # Given a node whose operator is in `kernels`, returns why it must stay float anyway, or None.
    kernel_obstacle: Callable[[ir.Node], str | None] = lambda node: None
    # The rule for each name in graph.patterns.PATTERNS. An unlisted pattern gets BY_OPERATOR.
    patterns: Mapping[str, PatternRule | RuleByMatch] = field(default_factory=dict)
    # Recognizes nodes that run on integers though their data is constant, like an embedding Gather.
    is_integer_lookup: Callable[[ir.Node], bool] = lambda node: False
    # The operators that the runtime cannot run, even in float. `ptqflow inspect` lists them.
    unsupported: frozenset[str] = frozenset()


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def pattern_rule(match: Match, operators: Operators) -> PatternRule:
    rule = operators.patterns.get(match.name, PatternRule.BY_OPERATOR)
    return rule if isinstance(rule, PatternRule) else rule(match)


def fused_patterns(graph: ir.Graph, operators: Operators) -> list[Match]:
    # Matching is slow on a large graph, and most targets fuse no pattern.
    if not any(rule is PatternRule.FUSED or callable(rule) for rule in operators.patterns.values()):
        return []
    matches = find_patterns(graph)
    return [match for match in matches if pattern_rule(match, operators) is PatternRule.FUSED]
