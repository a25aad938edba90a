"""How many bits the weights of each node get, and which kernel reads them."""

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import Layer

# By node name: 4 or 8, in place of what the general settings say.
Bits = Mapping[str, int]


def default_bits(
    graph: ir.Graph, ties: Mapping[ir.Node, Layer], node_settings: NodeSettings
) -> Bits:
    """Tables keep 8 bits: no refinement takes back their error, and they take no time."""
    nodes = [*constants_of(graph), *(layer.node for layer in ties.values())]
    asked = {node for node in nodes if node_settings.has_own_weights(node)}
    return {edit.name(node): 8 for node in nodes if node not in asked}


def with_bits(options: QuantizeOptions, bits: int | None) -> QuantizeOptions:
    if bits is None or (bits == 4) == options.has_narrow_weights:
        return options
    if bits == 4:
        return dataclasses.replace(options, weight_dtype="int4")
    return dataclasses.replace(options, weight_dtype="int8", block_size=None)


def uses_block_kernels(graph: ir.Graph, target: Target, options: QuantizeOptions) -> bool:
    """That kernel rounds its input, block by block, which is worth it for a model of tokens.

    Any other keeps float arithmetic, unless its weights are in blocks anyway.
    """
    reads_tokens = any(own[0].is_table for own in constants_of(graph).values())
    entries = (options.changed_by([entry]) for entry in options.operators)
    has_blocks = options.budget_mb or any(own.block for own in (options, *entries))
    return target.has_block_kernel and bool(
        has_blocks or (reads_tokens and options.mode == "weights")
    )
