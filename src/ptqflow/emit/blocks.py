"""ONNX Runtime's MatMulNBits, which multiplies by 4- or 8-bit weights in blocks of inputs."""

import numpy as np

from ptqflow.emit.qoperator import CONTRIB
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.numerics.grid import Scheme
from ptqflow.planning.bits import fits_block_kernel
from ptqflow.planning.plan import LayerWeights, Plan

# The kernel rounds each block of its input to 8 bits. It has no other fast form.
INTEGER_ARITHMETIC = 4
# Of a layer that has one scale for each channel. The first that divides its inputs is taken.
INPUT_BLOCKS = (64, 32)


def runs_in_blocks(layer: Layer, plan: Plan) -> bool:
    is_asked = plan.block_kernels and plan.precision(layer.node) == "weights"
    return is_asked and fits_block_kernel(layer, plan.layers[layer.name].grid)


def packed(weights: LayerWeights) -> np.ndarray:
    """(rows, blocks, bytes) of unsigned codes. The last block is filled up."""
    grid, (_, rows, columns) = weights.grid, weights.codes.shape
    size = _block_size(weights)
    codes = _unsigned(weights.codes[0], grid.scheme)
    return _bytes(
        np.pad(codes, [(0, 0), (0, -columns % size)]).reshape(rows, -1, size), grid.scheme
    )


def write_block_layer(editor: edit.Editor, layer: Layer, weights: LayerWeights) -> None:
    node, name, grid = layer.node, layer.name, weights.grid
    codes = packed(weights)
    rows, blocks, _ = codes.shape
    scales = editor.constant(f"{name}_scale", grid.scale.reshape(-1, len(grid.blocks or [1])))
    stored = editor.constant(f"{layer.weight.name}_quantized", codes)
    if not grid.blocks:
        shape = editor.constant(f"{name}_blocks", np.array([rows, blocks], np.int64))
        scales = editor.apply(node, "Expand", [scales, shape], f"{name}_scales")
        # The kernel packs constant weights with their scales as it loads, and gives noise if those
        # are not constant yet. So the weights are constant only once the optimizer has run too.
        stored = editor.apply(node, "Identity", [stored], f"{name}_b")
    inputs = [layer.input, stored, scales]
    if (grid.zero_point != grid.scheme.middle).any():
        zeros = np.broadcast_to(grid.zero_point, (1, rows, blocks))[0]
        inputs.append(
            editor.constant(
                f"{name}_zero_point", _bytes(_unsigned(zeros, grid.scheme), grid.scheme)
            )
        )
    product = editor.insert(
        node,
        "MatMulNBits",
        inputs,
        f"{name}_product",
        K=layer.fan_in,
        N=rows,
        bits=grid.scheme.bits,
        block_size=_block_size(weights),
        accuracy_level=INTEGER_ARITHMETIC,
    )
    product.domain, editor.graph.opset_imports[CONTRIB] = CONTRIB, 1
    result = product.outputs[0]
    if layer.bias_add is not None:
        layer.store(editor, bias=weights.bias)
    elif weights.bias is not None:
        bias = editor.constant(f"{name}.bias", weights.bias)
        result = editor.apply(node, "Add", [result, bias], f"{name}_biased")
    editor.bypass(node, result)
    product.name = name


def _block_size(weights: LayerWeights) -> int:
    if weights.grid.blocks:
        return weights.grid.blocks[0]
    columns = weights.codes.shape[2]
    return next((size for size in INPUT_BLOCKS if not columns % size), INPUT_BLOCKS[-1])


def _unsigned(codes: np.ndarray, scheme: Scheme) -> np.ndarray:
    return np.asarray(codes.view(np.uint8) + np.uint8((1 << (scheme.bits - 1)) - scheme.middle))


def _bytes(codes: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Of two 4-bit codes, the first is the low half of their byte."""
    if scheme.bits == 8:
        return codes
    pairs = codes[..., ::2].copy()
    pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return pairs
