"""Mix 4- and 8-bit weights for the least noise that fits quantize.budget_mb: a knapsack."""

import dataclasses

import numpy as np
import onnx_ir as ir
import scipy

from ptqflow.core.options import QuantizeOptions
from ptqflow.graph import edit
from ptqflow.graph.constants import reads_float_weights
from ptqflow.graph.files import graph_bytes, weight_bytes
from ptqflow.graph.subgraphs import subgraphs_of
from ptqflow.quantizer.costs.solver import solve_program
from ptqflow.quantizer.costs.weights import WeightCosts
from ptqflow.utils.errors import InputError

# The nodes that dequantize one weight add at most NODES_BYTES to the file, plus NAME_COPIES copies
# of the weight's name. An embedding table's nodes add TABLE_TIMES as much.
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
    """Start every weight at 4 bits, and spend the spare bytes on 8 bits where they help most."""
    if not options.budget_mb:
        return {}
    settings, excluded = costs.settings, costs.settings.ruled_out()
    nodes = [
        node
        for node in costs.counts
        if node.name not in excluded and settings.options(node).mode != "float"
        if node not in costs.constants or _is_always_stored(node, costs)
    ]

    def widths(node: ir.Node) -> tuple[int, int]:
        if not settings.has_own_weights(node):
            return 4, 8
        return (4, 4) if settings.options(node).has_narrow_weights else (8, 8)

    sizes = np.array([[costs.stored_bytes(n, bits) for bits in widths(n)] for n in nodes])
    noises = np.array([[costs.noise(n, "weights", bits) for bits in widths(n)] for n in nodes])
    min_bytes = _other_bytes(model, costs, nodes) + sum(narrow for narrow, _ in sizes)
    if (spare_bytes := options.budget_mb * 1e6 - min_bytes) < 0:
        raise TooSmallError(options.budget_mb, (min_bytes + 1) / 1e6)
    if not nodes:
        return {}
    gains = np.maximum(noises[:, 0] - noises[:, 1], 0)
    gets_8_bits = solve_program(
        # The gains are negated for a minimizer, and rounded so that float error cannot break ties.
        # The -1 gives 8 bits even to a weight whose gain rounds to zero, if there is room.
        -np.rint(1e9 * gains / (gains.sum() or 1)) - 1,
        integrality=1,
        bounds=scipy.optimize.Bounds(0, 1),
        constraints=scipy.optimize.LinearConstraint(sizes[:, 1] - sizes[:, 0], ub=spare_bytes),
    )
    return {edit.name(n): widths(n)[round(x)] for n, x in zip(nodes, gets_8_bits, strict=True)}


def check_size(quantized: ir.Model, budget_mb: float | None) -> None:
    if budget_mb and (size := (graph_bytes(quantized) + weight_bytes(quantized)) / 1e6) > budget_mb:
        raise InputError(
            f"quantize.budget_mb is {budget_mb:g}, and the model came out at {size:.4g} MB.\n"
            "Raise the budget."
        )


def _is_always_stored(node: ir.Node, costs: WeightCosts) -> bool:
    first = costs.constants[node][0]
    return (first.is_table or first.is_recurrent) and costs.settings.is_included(node)


def node_bytes(model: ir.Model) -> int:
    """Bound the size of everything but the weights, once the model is quantized."""
    readers = filter(reads_float_weights, model.graph.all_nodes())
    return graph_bytes(model) + sum(map(_added_bytes, readers))


def subgraph_budget_mb(budget_mb: float, model: ir.Model, subgraph: ir.Model) -> float:
    """Give a lifted subgraph a part of the model's budget, in proportion to its weights."""
    return (node_bytes(subgraph) + _weight_share(budget_mb, model) * weight_bytes(subgraph)) / 1e6


def without_subgraphs(options: QuantizeOptions, model: ir.Model) -> QuantizeOptions:
    """Return options with the outer graph's own budget, plus its subgraphs' float size."""
    if not (options.budget_mb and subgraphs_of(model.graph)):
        return options
    bare = model.clone()
    for subgraph in subgraphs_of(bare.graph):
        subgraph.clear()
    used = (value.const_value for value in bare.graph.initializers.values() if value.uses())
    outer_bytes = sum(tensor.nbytes for tensor in used if tensor is not None)
    inner_bytes = weight_bytes(model) - outer_bytes
    allowed = (
        node_bytes(model) + inner_bytes + _weight_share(options.budget_mb, model) * outer_bytes
    )
    return dataclasses.replace(options, budget_mb=allowed / 1e6)


def _weight_share(budget_mb: float, model: ir.Model) -> float:
    """Return the size that the budget leaves for weights, as a share of their float size."""
    return (budget_mb * 1e6 - node_bytes(model)) / weight_bytes(model)


def _added_bytes(node: ir.Node) -> int:
    longest = max(len(edit.name(node)), *(len(edit.name(value)) for value in edit.reads(node)))
    return (NODES_BYTES + NAME_COPIES * longest) * (TABLE_TIMES if node.op_type == "Gather" else 1)


def _other_bytes(model: ir.Model, costs: WeightCosts, nodes: list[ir.Node]) -> int:
    """Bound the quantized model's size without the weights of `nodes`."""
    ties = costs.settings.ties
    tied = {edit.operand(table): costs.counts[layer.node] for table, layer in ties.items()}
    counts = {tuple(v for v in n.inputs[:2] if v and v.const_value): costs.counts[n] for n in nodes}
    return node_bytes(model) + weight_bytes(model) - 4 * (sum(counts.values()) + sum(tied.values()))
