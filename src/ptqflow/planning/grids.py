"""Give a grid to each tensor that an integer node reads or writes.

1. A Relu or Clip shares its grid with its input, so the rounding does the clamping.
2. Tensors that only move or join values share one grid, so nothing is rounded twice.
3. A tensor read through SiLU, hard-swish or a sigmoid takes the range that serves that result.
   So does one that is added to another and then clamped.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles
from ptqflow.numerics.grid import Grid, Scheme
from ptqflow.numerics.ranges import MATRIX_USE, PLAIN_USE, Response, Use, choose_range
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Placement

GATES = ("Sigmoid", "HardSigmoid")
IsInteger = Callable[[ir.Node], bool]


def fit_grids(
    graph: ir.Graph,
    placement: Placement,
    statistics: Statistics,
    scheme: Scheme,
    options: QuantizeOptions,
) -> dict[str, Grid]:
    def is_integer(node: ir.Node) -> bool:
        return node.graph is graph and placement[edit.name(node)].precision == "integer"

    owners: dict[ir.Value, ir.Value] = {}
    for node in filter(is_integer, graph):
        gives_codes = node.op_type not in ("Gemm", "MatMul")
        for value in (*roles.data_inputs(node), *(node.outputs if gives_codes else ())):
            if value in owners:
                continue
            if value.producer() is node and (roles.moves_values(node) or roles.clamp_bounds(node)):
                owners[value] = owners[edit.operand(node)]
            else:
                owners[value] = _owner(value, is_integer, statistics)

    def fit(value: ir.Value) -> Grid:
        maker = value.producer()
        if maker is not None and is_integer(maker) and maker.op_type == "HardSigmoid":
            return Scheme(scheme.dtype, symmetric=False).fit(0, 1)
        seen = statistics[edit.name(value)]
        use = _use(value, statistics)
        return scheme.fit(*choose_range(seen, options.method, scheme, options.percentile, use))

    grids = {owner: fit(owner) for owner in dict.fromkeys(owners.values())}
    return {edit.name(value): grids[owner] for value, owner in owners.items()}


def _owner(value: ir.Value, is_integer: IsInteger, statistics: Statistics) -> ir.Value:
    """The last tensor that `value` reaches, and alone, with no arithmetic on the way."""
    if edit.kind(value.producer()) == "HardSigmoid":
        return value
    clamped = False
    while (reader := edit.only_reader(value)) and is_integer(reader) and len(reader.outputs) == 1:
        result = reader.outputs[0]
        if roles.clamp_bounds(reader):
            clamped = True
        elif reader.op_type == "Concat":
            # A wider grid would no longer clamp.
            if clamped and statistics[edit.name(result)].minimum < 0:
                break
        elif not roles.moves_values(reader):
            break
        value = result
    return value


def _use(value: ir.Value, statistics: Statistics) -> Use:
    if any(edit.kind(node) in ("Gemm", "MatMul") for node in value.consumers()):
        return MATRIX_USE
    response = _gate_response(value) or _sum_response(value, statistics)
    return Use(response) if response else PLAIN_USE


def _gate_response(value: ir.Value) -> Response | None:
    readers = [node for node in value.consumers() if edit.kind(node) not in roles.MEASURING]
    gate = next((node for node in readers if edit.kind(node) in GATES), None)
    if gate is None or value.is_graph_output():
        return None
    alpha, beta = roles.hard_sigmoid_terms(gate)

    def squash(x: np.ndarray) -> np.ndarray:
        if gate.op_type == "Sigmoid":
            return np.asarray(0.5 + 0.5 * np.tanh(x / 2))
        return np.asarray(np.clip(alpha * x + beta, 0, 1))

    if readers == [gate]:
        return squash
    product = edit.only_reader(gate.outputs[0])
    if edit.kind(product) == "Mul" and set(readers) == {gate, product}:
        return lambda x: x * squash(x)
    return None


def _sum_response(value: ir.Value, statistics: Statistics) -> Response | None:
    """Under a Relu, a term so negative that the other cannot make up for it is as good as any."""
    add = edit.only_reader(value)
    if add is None or edit.kind(add) != "Add":
        return None
    bounds = roles.clamp_bounds(edit.only_reader(add.outputs[0]))
    other = statistics.get(edit.name(edit.other_operand(add, value)))
    if bounds is None or other is None:
        return None
    return lambda x: np.clip(x, bounds[0] - other.maximum, bounds[1] - other.minimum)
