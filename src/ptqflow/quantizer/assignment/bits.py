"""How many bits each node's weights get, and whether MatMulNBits reads them."""

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import Layer

# 4 or 8 by node name. An entry overrides quantize.weight_dtype.
Bits = Mapping[str, int]


def default_bits(graph: ir.Graph, ties: Mapping[ir.Node, Layer], settings: NodeSettings) -> Bits:
    """Keep tables and other large constants at 8 bits, unless the user sets their type.

    Refinement cannot compensate their error, and 4 bits would not make them faster.
    """
    nodes = [*constants_of(graph), *(layer.node for layer in ties.values())]
    return {edit.name(node): 8 for node in nodes if not settings.has_own_weights(node)}


def with_bits(options: QuantizeOptions, bits: int | None) -> QuantizeOptions:
    if bits is None or (bits == 4) == options.has_narrow_weights:
        return options
    if bits == 4:
        return dataclasses.replace(options, weight_dtype="int4")
    return dataclasses.replace(options, weight_dtype="int8", block_size=None)


def uses_block_kernels(graph: ir.Graph, target: Target, options: QuantizeOptions) -> bool:
    """Use MatMulNBits for blocked weights, and for a language model in mode weights.

    That kernel also quantizes its input, block by block, so other models keep float arithmetic.
    """
    if not target.capabilities.has_block_kernel:
        return False
    variants = (options, *(options.changed_by([entry]) for entry in options.operators))
    if options.budget_mb or any(variant.block for variant in variants):
        return True
    has_embeddings = any(constants[0].is_table for constants in constants_of(graph).values())
    return has_embeddings and options.mode == "weights"
