"""Give a grid to each tensor that an integer node reads or writes.

1. A Relu or Clip shares its grid with its input, so the rounding does the clamping.
2. Tensors that only move or join values share one grid, so nothing is rounded twice.
3. A tensor read through a pattern such as SiLU, or a sigmoid, takes the range that serves it.
   So does one that is added to another and then clamped. One that MaxPool reads keeps its peaks.
4. The grids around an integer x * gate(x) are aligned with each other, if the target asks for it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import layer_upstream
from ptqflow.graph.patterns import find_patterns, pattern_reading
from ptqflow.graph.patterns.elementwise import unary_function
from ptqflow.graph.patterns.match import Match, value_consumers
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.numerics.gated import align_grids
from ptqflow.numerics.grid import Grid, Scheme
from ptqflow.numerics.ranges import Method, choose_range
from ptqflow.numerics.ranges.request import MATRIX_USE, PLAIN_USE, Response, Use
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Placement, Precision
from ptqflow.planning.selection import Selection
from ptqflow.planning.target import PatternRule, Target

GATES = ("Sigmoid", "HardSigmoid")
IsInteger = Callable[[ir.Node], bool]


def fit_grids(
    graph: ir.Graph,
    placement: Placement,
    statistics: Statistics,
    target: Target,
    selection: Selection,
    precision: Precision = "integer",
    for_pricing: bool = False,
) -> dict[str, Grid]:
    """For the nodes of one static precision, to which those of the other are like float ones.

    Prices take the ranges of least error, so that a sweep of methods compares only ranges. They
    also leave out step 4, which takes time and which no model of the noise can see.
    """

    def is_integer(node: ir.Node) -> bool:
        return node.graph is graph and placement[edit.name(node)].precision == precision

    def coded_values(node: ir.Node) -> list[ir.Value]:
        is_wide = placement[edit.name(node)].precision == "integer16"
        narrow = [edit.operand(node, i) for i in target.narrow_inputs(node)] if is_wide else []
        return target.coded_values(node) if is_integer(node) else narrow

    def fixed_grid(value: ir.Value, own: QuantizeOptions) -> Grid | None:
        if (producer := value.producer()) is None or not is_integer(producer):
            return None
        return target.fixed_grid(producer, target.scheme_of(precision, own))

    if precision == "integer16" and target.wide_dtype is None:
        return {}
    fused = [match for match in target.fused_patterns(graph) if is_integer(match.nodes[0])]
    inner = {node.outputs[0] for match in fused for node in match.nodes[:-1]}
    owners: dict[ir.Value, ir.Value] = {}
    touching = defaultdict(list)
    for node in graph:
        for value in coded_values(node):
            if value in inner:
                continue
            if value.producer() is node and target.keeps_grid(node):
                owners[value] = owners[edit.operand(node)]
            elif value not in owners:
                is_fixed = fixed_grid(value, selection.options(node)) is not None
                owners[value] = value if is_fixed else _owner(value, is_integer, statistics)
            touching[owners[value]].append(node)
    options = {owner: selection.options(*nodes) for owner, nodes in touching.items()}

    def fit(value: ir.Value, own: QuantizeOptions) -> Grid:
        if fixed := fixed_grid(value, own):
            return fixed
        scheme = target.scheme_of(precision, own)
        required = (target.required_scheme(node, value) for node in touching[value])
        scheme = next(filter(None, required), scheme)
        seen, use = statistics[edit.name(value)], use_of(value, statistics)
        method: Method = "mse" if for_pricing else own.method
        return scheme.fit(*choose_range(seen, method, scheme, own.percentile, use))

    grids = {owner: fit(owner, own) for owner, own in options.items()}
    by_error = {v for v, o in options.items() if o.method == "mse" and grids[v].scheme.bits == 8}
    gated = [m for m in find_patterns(graph) if target.pattern_rule(m) is PatternRule.ALIGNED]
    if not for_pricing:
        _align_gated(gated, {v: o for v, o in owners.items() if o in by_error}, grids, statistics)
    found = {
        value: grids[owner]
        for value, owner in owners.items()
        if not (
            target.fuses(value) and all(map(is_integer, (edit.producer(value), *value.consumers())))
        )
    }
    if target.rounds_constants:
        in_patterns = {node for match in fused for node in match.nodes}
        for node in filter(is_integer, graph):
            scheme = target.scheme_of(precision, selection.options(node))
            found |= {} if node in in_patterns else _constant_grids(node, scheme, statistics)
    return {edit.name(value): grid for value, grid in found.items()}


def _constant_grids(node: ir.Node, scheme: Scheme, statistics: Statistics) -> dict[ir.Value, Grid]:
    """A MatMul's bias is not among them: it is int32, like any other."""
    constants = [] if layer_upstream(node.outputs[0]) else roles.data_constants(node)
    arrays = {value: rounded_constant(value, statistics) for value in constants}
    return {v: scheme.fit(a.min(initial=0), a.max(initial=0)) for v, a in arrays.items()}


def rounded_constant(value: ir.Value, statistics: Statistics) -> np.ndarray:
    """The numbers that its grid must hold: a mask is only as deep as its stand-in."""
    array, stand_in = np.asarray(edit.constant(value)), statistics.get(edit.name(value))
    return np.asarray(np.clip(array, stand_in.minimum, stand_in.maximum)) if stand_in else array


def _align_gated(
    matches: list[Match],
    owners: dict[ir.Value, ir.Value],
    grids: dict[ir.Value, Grid],
    statistics: Statistics,
) -> None:
    sharers = Counter(owners.values())
    for match in matches:
        x, gate = match.input, match.gate
        if gate is None or not match.is_only_consumer or sharers[x] != 1:
            continue
        gating, result, squash = gate.outputs[0], match.output, unary_function(gate)
        if squash and owners.get(gating) is gating and result in owners:
            three = grids[x], grids[gating], grids[owners[result]]
            grids[x], grids[owners[result]] = align_grids(
                statistics[edit.name(x)],
                squash,
                three,
                use_of(x, statistics).clipping_weight,
                output_is_free=sharers[result] == 1,
            )


def _owner(
    value: ir.Value, is_integer: IsInteger, statistics: Statistics, clamped: bool = False
) -> ir.Value:
    """The last tensor that `value` reaches, and alone, with no arithmetic on the way."""
    if edit.kind(value.producer()) == "HardSigmoid":
        return value

    def passes(consumer: ir.Node) -> bool:
        if not is_integer(consumer) or len(consumer.outputs) != 1:
            return False
        if consumer.op_type == "Concat":
            # A wider grid would no longer clamp.
            return not clamped or statistics[edit.name(consumer.outputs[0])].minimum >= 0
        return roles.moves_values(consumer)

    while (consumer := edit.only_consumer(value)) and is_integer(consumer):
        if roles.clamp_bounds(consumer):
            clamped = True
        elif not passes(consumer):
            return value
        value = consumer.outputs[0]
    consumers = value.consumers()
    if value.is_graph_output() or not all(map(passes, consumers)):
        return value
    # Branches that meet again, as in a pyramid of pools.
    ends = {_owner(consumer.outputs[0], is_integer, statistics, clamped) for consumer in consumers}
    return ends.pop() if len(ends) == 1 else value


def use_of(value: ir.Value, statistics: Statistics) -> Use:
    if any(edit.kind(node) in ("Gemm", "MatMul") for node in value.consumers()):
        return MATRIX_USE
    if (match := pattern_reading(value)) and match.function:
        response, result = match.function, match.output
    else:
        own = _gate_response(value) or _sum_response(value, statistics)
        response, result = own or PLAIN_USE.response, value
    copies = _pooled_copies(result)
    return Use(response, min(copies * PLAIN_USE.clipping_weight, MATRIX_USE.clipping_weight))


def _pooled_copies(value: ir.Value) -> float:
    """How many times the share of a peak among the values grows in the MaxPools downstream."""
    pools = (node for node in value.consumers() if edit.kind(node) == "MaxPool")
    return max(
        (
            math.prod(edit.attribute(pool, "kernel_shape")) * _pooled_copies(pool.outputs[0])
            for pool in pools
        ),
        default=1.0,
    )


def _gate_response(value: ir.Value) -> Response | None:
    consumers = value_consumers(value)
    if len(consumers) != 1 or value.is_graph_output() or edit.kind(consumers[0]) not in GATES:
        return None
    return unary_function(consumers[0])


def _sum_response(value: ir.Value, statistics: Statistics) -> Response | None:
    """Under a Relu, a term so negative that the other cannot make up for it is as good as any."""
    add = edit.only_consumer(value)
    if add is None or edit.kind(add) != "Add":
        return None
    bounds = roles.clamp_bounds(edit.only_consumer(add.outputs[0]))
    other = statistics.get(edit.name(edit.other_operand(add, value)))
    if bounds is None or other is None or why_uncalibrated(*add.outputs):
        return None
    return lambda x: np.clip(x, bounds[0] - other.maximum, bounds[1] - other.minimum)
