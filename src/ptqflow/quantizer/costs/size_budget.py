"""Mix 4- and 8-bit weights for the least noise that fits quantize.budget_mb: a knapsack."""

import numpy as np
import onnx_ir as ir
import scipy

from ptqflow.core.options import QuantizeOptions
from ptqflow.graph import edit
from ptqflow.graph.constants import reads_float_weights
from ptqflow.graph.files import graph_bytes, weight_bytes
from ptqflow.quantizer.costs.solver import solve_program
from ptqflow.quantizer.costs.weights import WeightCosts
from ptqflow.utils.errors import InputError

# The nodes that read one weight's codes take at most this many bytes, and this many copies of its
# name. A table's take more.
NODES_BYTES, NAME_COPIES, TABLE_TIMES = 250, 12, 12


class TooSmallError(InputError):
    def __init__(self, budget_mb: float, min_mb: float) -> None:
        super().__init__(budget_mb, min_mb)
        self.min_mb = min_mb

    def __str__(self) -> str:
        return (
            f"quantize.budget_mb is {self.args[0]:g}, and with 4-bit weights throughout this "
            f"model takes {self.min_mb:.4g} MB.\nRaise the budget, or quantize.block_size."
        )


def fitting_bits(model: ir.Model, costs: WeightCosts, options: QuantizeOptions) -> dict[str, int]:
    if not options.budget_mb:
        return {}
    node_settings, left_out = costs.node_settings, costs.node_settings.ruled_out()
    nodes = [
        node
        for node in costs.counts
        if node.name not in left_out and node_settings.options(node).mode != "float"
        if node not in costs.constants or _is_always_stored(node, costs)
    ]
    # What the user chose for a node holds.
    widths = [
        [4 if node_settings.options(n).has_narrow_weights else 8] * 2
        if node_settings.has_own_weights(n)
        else [4, 8]
        for n in nodes
    ]
    pairs = list(zip(nodes, widths, strict=True))
    sizes = np.array([[costs.stored_bytes(n, b) for b in own] for n, own in pairs]).reshape(-1, 2)
    noises = np.array([[costs.noise(n, "weights", b) for b in own] for n, own in pairs])
    least = _other_bytes(model, costs, nodes) + sizes[:, 0].sum()
    if least > options.budget_mb * 1e6:
        raise TooSmallError(options.budget_mb, (least + 1) / 1e6)
    if not nodes:
        return {}
    gains, costs = np.maximum(noises[:, 0] - noises[:, 1], 0), sizes[:, 1] - sizes[:, 0]
    wider = solve_program(
        # Whole numbers, so that the last bits of a sum decide nothing.
        -np.rint(1e9 * gains / (gains.sum() or 1)) - 1,
        integrality=1,
        bounds=scipy.optimize.Bounds(0, 1),
        constraints=scipy.optimize.LinearConstraint(costs, ub=options.budget_mb * 1e6 - least),
    )
    return {edit.name(n): own[round(x)] for (n, own), x in zip(pairs, wider, strict=True)}


def check_size(quantized: ir.Model, budget_mb: float | None) -> None:
    if budget_mb and (size := (graph_bytes(quantized) + weight_bytes(quantized)) / 1e6) > budget_mb:
        raise InputError(
            f"quantize.budget_mb is {budget_mb:g}, and the model came out at {size:.4g} MB.\n"
            "Raise the budget."
        )


def _is_always_stored(node: ir.Node, costs: WeightCosts) -> bool:
    first = costs.constants[node][0]
    return (first.is_table or first.is_recurrent) and costs.node_settings.is_included(node)


def node_bytes(model: ir.Model) -> int:
    """At most, for all but the weights, once the model is quantized."""
    readers = filter(reads_float_weights, model.graph.all_nodes())
    return graph_bytes(model) + sum(map(_added_bytes, readers))


def share_of(budget_mb: float, model: ir.Model) -> float:
    """What a budget leaves of the float weights' size."""
    return (budget_mb * 1e6 - node_bytes(model)) / weight_bytes(model)


def _added_bytes(node: ir.Node) -> int:
    longest = max(len(edit.name(node)), *(len(edit.name(value)) for value in edit.reads(node)))
    return (NODES_BYTES + NAME_COPIES * longest) * (TABLE_TIMES if node.op_type == "Gather" else 1)


def _other_bytes(model: ir.Model, costs: WeightCosts, nodes: list[ir.Node]) -> int:
    tied = {edit.operand(table): costs.counts[layer.node] for table, layer in costs.ties.items()}
    own = {tuple(v for v in n.inputs[:2] if v and v.const_value): costs.counts[n] for n in nodes}
    return node_bytes(model) + weight_bytes(model) - 4 * (sum(own.values()) + sum(tied.values()))
