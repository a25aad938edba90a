"""How much of a model is quantized, in bytes and in multiply-adds, and what stays float."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.backends.writer.blocks import fits_block_kernel
from ptqflow.calibration.result import Statistics, sizes_of
from ptqflow.core.plan import QUANTIZED, STATIC, Plan
from ptqflow.graph import edit, roles
from ptqflow.graph.constants import MIN_ELEMENTS, READING_WEIGHTS, constants_of
from ptqflow.graph.files import weight_bytes
from ptqflow.graph.layer import WEIGHTED, Layer, layers_of
from ptqflow.graph.subgraphs import subgraphs_of
from ptqflow.graph.ties import tied_layers
from ptqflow.quantizer.costs.timing import multiply_adds

# The summary lists the 5 largest weights left in float, if each has 0.2% of all weight bytes.
MAX_NAMED, MIN_NAMED_SHARE = 5, 0.002


class Weights(NamedTuple):
    node: ir.Node
    float_bytes: int
    is_quantized: bool
    reason: str


@dataclass
class Coverage:
    # Keyed by content, so that weights which several nodes or graphs share count once.
    weights: dict[object, Weights] = field(default_factory=dict)
    multiply_adds: float = 0.0
    integer_multiply_adds: float = 0.0

    def add(self, subgraph: "Coverage", runs: float) -> None:
        self.weights = subgraph.weights | self.weights
        self.multiply_adds += runs * subgraph.multiply_adds
        self.integer_multiply_adds += runs * subgraph.integer_multiply_adds

    def to_json(self) -> dict[str, Any]:
        total = sum(weights.float_bytes for weights in self.weights.values()) or 1
        left = [weights for weights in self.weights.values() if not weights.is_quantized]
        largest = sorted(left, key=lambda weights: -weights.float_bytes)[:MAX_NAMED]
        return {
            "weight_bytes": 1 - sum(weights.float_bytes for weights in left) / total,
            "multiply_adds": self.integer_multiply_adds / (self.multiply_adds or 1),
            "largest_left": [
                {"name": node.name, "operator": node.op_type, "mb": size / 1e6, "reason": reason}
                for node, size, _, reason in largest
                if size >= MIN_NAMED_SHARE * total
            ],
        }


def coverage_of(
    model: ir.Model, plan: Plan, statistics: Statistics, planned: Container[str]
) -> Coverage:
    """Measure one graph. The subgraphs named in `planned` are left for the caller to add."""
    graph, coverage, size_of = model.graph, Coverage(), sizes_of(statistics)

    def count(key: object, node: ir.Node, size: int, is_quantized: bool) -> None:
        reason = plan.assignment[edit.name(node)].reason
        coverage.weights[key] = Weights(node, size, is_quantized, reason)

    for layer in layers_of(graph):
        is_quantized = plan.precision(layer.node) in QUANTIZED
        count(_key(layer.matrix()), layer.node, 4 * math.prod(layer.shape), is_quantized)
    constants, ties = constants_of(graph), tied_layers(graph)
    for node, node_constants in constants.items():
        is_quantized = plan.precision(node) in QUANTIZED
        if node in ties and (is_quantized or node.name in plan.ties):
            continue  # This table is stored as the weight of its tied layer, counted above.
        for constant in node_constants:
            count(_key(constant.matrix()), node, 4 * constant.size, is_quantized)
    for subgraph in subgraphs_of(graph):
        if subgraph.name not in planned:
            count(subgraph.name, subgraph.node, weight_bytes(subgraph.lifted(model)), False)
    for node in graph:
        # Some operators, such as tree ensembles, keep their weights in attributes.
        lists = (e.value for e in node.attributes.values() if e.type == ir.AttributeType.FLOATS)
        if (length := sum(map(len, lists))) >= MIN_ELEMENTS:
            count(node, node, 4 * length, False)
        if edit.kind(node) in WEIGHTED or (node in constants and node.op_type in READING_WEIGHTS):
            work = multiply_adds(node, size_of) if len(node.inputs) > 1 else 0
            coverage.multiply_adds += work * (not _is_quantized_already(node))
            coverage.integer_multiply_adds += work * _multiplies_integers(node, plan)
    return coverage


def count_quantized_already(graph: ir.Graph) -> int:
    """Count the layers that the input model has in quantized form."""
    nodes = graph.all_nodes()
    return sum(_is_quantized_already(n) or n.op_type in roles.INTEGER_KERNELS for n in nodes)


def _is_quantized_already(node: ir.Node) -> bool:
    operands = node.inputs[1:2] if edit.kind(node) in WEIGHTED else ()
    return any(v and edit.kind(v.producer()) == "DequantizeLinear" for v in operands)


def _multiplies_integers(node: ir.Node, plan: Plan) -> bool:
    if (layer := Layer.of(node)) and plan.precision(node) == "weights":
        return plan.block_kernels and fits_block_kernel(layer, plan.layers[layer.name].qparams)
    return plan.precision(node) in (*STATIC, "dynamic")


def _key(matrix: np.ndarray) -> object:
    """A cheap fingerprint: the shape, the first row and the last column."""
    return matrix.shape, matrix[0, 0].tobytes(), matrix[-1, :, -1].tobytes()
