"""How many bits the weights of each node get, and which kernel reads them."""

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import Layer
from ptqflow.numerics.grid import Grid
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.selection import Selection
from ptqflow.planning.target import Target

# By node name: 4 or 8, in place of what the general settings say.
Bits = Mapping[str, int]
# Those that MatMulNBits takes.
KERNEL_BLOCKS = (16, 32, 64, 128, 256)


def default_bits(graph: ir.Graph, ties: Mapping[ir.Node, Layer], selection: Selection) -> Bits:
    """Tables keep 8 bits: no refinement takes back their error, and they take no time."""
    nodes = [*constants_of(graph), *(layer.node for layer in ties.values())]
    asked = {node for node in nodes if selection.has_own_weights(node)}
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


def fits_block_kernel(layer: Layer, grid: Grid) -> bool:
    is_product = layer.is_plain and not layer.is_conv and layer.input.const_value is None
    if grid.blocks:
        return is_product and grid.blocks[0] in KERNEL_BLOCKS
    return is_product and layer.fan_in >= KERNEL_BLOCKS[1]
