"""Give a grid to each tensor that an integer node reads or writes.

1. A Relu or Clip shares its grid with its input, so the rounding does the clamping.
2. Tensors that only move or join values share one grid, so nothing is rounded twice.
3. A tensor read through a pattern such as SiLU, or a sigmoid, takes the range that serves it.
   So does one that is added to another and then clamped. One that MaxPool reads keeps its peaks.
4. The grids around an integer x * gate(x) are aligned with each other, if the target asks for it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import PatternRule, Target
from ptqflow.calibration.result import Statistics
from ptqflow.calibration.tensor_use import use_of
from ptqflow.core.gated import align_qparams
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Assignment, Precision
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.core.ranges import Method, choose_range
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import layer_upstream
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.patterns.elementwise import unary_function
from ptqflow.graph.patterns.match import Match

IsInteger = Callable[[ir.Node], bool]


def fit_activations(
    graph: ir.Graph,
    assignment: Assignment,
    statistics: Statistics,
    target: Target,
    node_settings: NodeSettings,
    precision: Precision = "integer",
    for_costs: bool = False,
) -> dict[str, QuantParams]:
    """For the nodes of one static precision, to which those of the other are like float ones.

    CostModel take the ranges of least error, so that a sweep of methods compares only ranges. They
    also leave out step 4, which takes time and which no model of the noise can see.
    """

    def is_integer(node: ir.Node) -> bool:
        return node.graph is graph and assignment[edit.name(node)].precision == precision

    def coded_values(node: ir.Node) -> list[ir.Value]:
        is_wide = assignment[edit.name(node)].precision == "integer16"
        narrow = [edit.operand(node, i) for i in target.narrow_inputs(node)] if is_wide else []
        return target.coded_values(node) if is_integer(node) else narrow

    def fixed_qparams(value: ir.Value, own: QuantizeOptions) -> QuantParams | None:
        if (producer := value.producer()) is None or not is_integer(producer):
            return None
        return target.fixed_qparams(producer, target.scheme_of(precision, own))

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
            if value.producer() is node and target.keeps_qparams(node):
                owners[value] = owners[edit.operand(node)]
            elif value not in owners:
                is_fixed = fixed_qparams(value, node_settings.options(node)) is not None
                owners[value] = value if is_fixed else _owner(value, is_integer, statistics)
            touching[owners[value]].append(node)
    options = {owner: node_settings.options(*nodes) for owner, nodes in touching.items()}

    def fit(value: ir.Value, own: QuantizeOptions) -> QuantParams:
        if fixed := fixed_qparams(value, own):
            return fixed
        scheme = target.scheme_of(precision, own)
        required = (target.required_scheme(node, value) for node in touching[value])
        scheme = next(filter(None, required), scheme)
        seen, use = statistics[edit.name(value)], use_of(value, statistics)
        method: Method = "mse" if for_costs else own.method
        return scheme.fit(*choose_range(seen, method, scheme, own.percentile, use))

    tensor_qparams = {owner: fit(owner, own) for owner, own in options.items()}
    by_error = {
        v for v, o in options.items() if o.method == "mse" and tensor_qparams[v].scheme.bits == 8
    }
    gated = [m for m in find_patterns(graph) if target.pattern_rule(m) is PatternRule.ALIGNED]
    if not for_costs:
        _align_gated(
            gated, {v: o for v, o in owners.items() if o in by_error}, tensor_qparams, statistics
        )
    found = {
        value: tensor_qparams[owner]
        for value, owner in owners.items()
        if not (
            target.fuses(value) and all(map(is_integer, (edit.producer(value), *value.consumers())))
        )
    }
    if target.rounds_constants:
        in_patterns = {node for match in fused for node in match.nodes}
        for node in filter(is_integer, graph):
            scheme = target.scheme_of(precision, node_settings.options(node))
            found |= {} if node in in_patterns else _constant_grids(node, scheme, statistics)
    return {edit.name(value): qparams for value, qparams in found.items()}


def _constant_grids(
    node: ir.Node, scheme: Scheme, statistics: Statistics
) -> dict[ir.Value, QuantParams]:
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
    tensor_qparams: dict[ir.Value, QuantParams],
    statistics: Statistics,
) -> None:
    sharers = Counter(owners.values())
    for match in matches:
        x, gate = match.input, match.gate
        if gate is None or not match.is_only_consumer or sharers[x] != 1:
            continue
        gating, result, squash = gate.outputs[0], match.output, unary_function(gate)
        if squash and owners.get(gating) is gating and result in owners:
            three = tensor_qparams[x], tensor_qparams[gating], tensor_qparams[owners[result]]
            tensor_qparams[x], tensor_qparams[owners[result]] = align_qparams(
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
