"""ONNX Runtime's MatMulNBits, which multiplies by 4- or 8-bit weights in blocks of inputs."""

import numpy as np

from ptqflow.backends.writer.qoperator import CONTRIB
from ptqflow.core.plan import LayerWeights, Plan
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer

# The kernel rounds each block of its input to 8 bits. It has no other fast form.
INTEGER_ARITHMETIC = 4
# Of a layer that has one scale for each channel. The first that divides its inputs is taken.
INPUT_BLOCKS = (64, 32)

# The block sizes that MatMulNBits takes.
KERNEL_BLOCKS = (16, 32, 64, 128, 256)


def fits_block_kernel(layer: Layer, qparams: QuantParams) -> bool:
    is_product = layer.is_plain and not layer.is_conv and layer.input.const_value is None
    if qparams.blocks:
        return is_product and qparams.blocks[0] in KERNEL_BLOCKS
    return is_product and layer.fan_in >= KERNEL_BLOCKS[1]


def runs_in_blocks(layer: Layer, plan: Plan) -> bool:
    is_asked = plan.block_kernels and plan.precision(layer.node) == "weights"
    return is_asked and fits_block_kernel(layer, plan.layers[layer.name].qparams)


def packed(weights: LayerWeights) -> np.ndarray:
    """(rows, blocks, bytes) of unsigned codes. The last block is filled up."""
    qparams, (_, rows, columns) = weights.qparams, weights.qvalues.shape
    size = _block_size(weights)
    qvalues = _unsigned(weights.qvalues[0], qparams.scheme)
    return _bytes(
        np.pad(qvalues, [(0, 0), (0, -columns % size)]).reshape(rows, -1, size), qparams.scheme
    )


def write_block_layer(editor: edit.Editor, layer: Layer, weights: LayerWeights) -> None:
    node, name, qparams = layer.node, layer.name, weights.qparams
    qvalues = packed(weights)
    rows, blocks, _ = qvalues.shape
    scales = editor.constant(f"{name}_scale", qparams.scale.reshape(-1, len(qparams.blocks or [1])))
    stored = editor.constant(f"{layer.weight.name}_quantized", qvalues)
    if not qparams.blocks:
        shape = editor.constant(f"{name}_blocks", np.array([rows, blocks], np.int64))
        scales = editor.apply(node, "Expand", [scales, shape], f"{name}_scales")
        # The kernel packs constant weights with their scales as it loads, and gives noise if those
        # are not constant yet. So the weights are constant only once the optimizer has run too.
        stored = editor.apply(node, "Identity", [stored], f"{name}_b")
    inputs = [layer.input, stored, scales]
    if (qparams.zero_point != qparams.scheme.middle).any():
        zeros = np.broadcast_to(qparams.zero_point, (1, rows, blocks))[0]
        inputs.append(
            editor.constant(
                f"{name}_zero_point", _bytes(_unsigned(zeros, qparams.scheme), qparams.scheme)
            )
        )
    product = editor.insert(
        node,
        "MatMulNBits",
        inputs,
        f"{name}_product",
        K=layer.fan_in,
        N=rows,
        bits=qparams.scheme.bits,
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
    if weights.qparams.blocks:
        return weights.qparams.blocks[0]
    columns = weights.qvalues.shape[2]
    return next((size for size in INPUT_BLOCKS if not columns % size), INPUT_BLOCKS[-1])


def _unsigned(qvalues: np.ndarray, scheme: Scheme) -> np.ndarray:
    return np.asarray(qvalues.view(np.uint8) + np.uint8((1 << (scheme.bits - 1)) - scheme.middle))


def _bytes(qvalues: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Of two 4-bit codes, the first is the low half of their byte."""
    if scheme.bits == 8:
        return qvalues
    pairs = qvalues[..., ::2].copy()
    pairs[..., : qvalues.shape[-1] // 2] |= qvalues[..., 1::2] << 4
    return pairs
