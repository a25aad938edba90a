"""Write ONNX Runtime's MatMulNBits, which has 4- or 8-bit weights in blocks of input channels."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.backends.writer.qoperator import CONTRIB
from ptqflow.core.plan import LayerWeights, Plan
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer

# The block sizes that MatMulNBits takes.
KERNEL_BLOCKS = (16, 32, 64, 128, 256)
# The kernel needs a block size for per-channel weights too. They get the first of these sizes that
# divides the number of input channels, or else the last.
PER_CHANNEL_BLOCKS = (64, 32)
# The only fast `accuracy_level`. With it, the kernel quantizes each block of its input to int8.
INT8_ARITHMETIC = 4


def fits_block_kernel(layer: Layer, qparams: QuantParams) -> bool:
    if not layer.is_plain or layer.is_conv or layer.input.const_value is not None:
        return False
    if qparams.blocks:
        return qparams.blocks[0] in KERNEL_BLOCKS
    return layer.fan_in >= min(PER_CHANNEL_BLOCKS)


def runs_in_blocks(layer: Layer, plan: Plan) -> bool:
    is_planned = plan.block_kernels and plan.precision(layer.node) == "weights"
    return is_planned and fits_block_kernel(layer, plan.layers[layer.name].qparams)


def packed(weights: LayerWeights) -> np.ndarray:
    """Lay weights out as the kernel takes them: (rows, blocks, bytes), the last block padded."""
    scheme, (_, rows, columns) = weights.qparams.scheme, weights.qvalues.shape
    size = _block_size(weights)
    padded = np.pad(_unsigned(weights.qvalues[0], scheme), [(0, 0), (0, -columns % size)])
    return _bytes(padded.reshape(rows, -1, size), scheme)


def as_float32(editor: edit.Editor, consumer: ir.Node, scales: ir.Value) -> ir.Value:
    """Convert scales that are stored in float16. The runtime does that once, at load."""
    if scales.dtype != ir.DataType.FLOAT16:
        return scales
    return editor.apply(consumer, "Cast", [scales], f"{scales.name}_float", to=ir.DataType.FLOAT)


def add_block_product(
    editor: edit.Editor, layer: Layer, weights: LayerWeights, is_half: bool
) -> ir.Node:
    """`is_half` says that `half.py` will convert the kernel to float16, along with its scales."""
    node, name, qparams, scheme = layer.node, layer.name, weights.qparams, weights.qparams.scheme
    qvalues = packed(weights)
    rows, blocks, _ = qvalues.shape
    scale = qparams.scale if is_half else qparams.stored_scale
    scales = editor.constant(f"{name}_scale", scale.reshape(-1, len(qparams.blocks or [1])))
    scales = as_float32(editor, node, scales)
    stored = editor.constant(f"{layer.weight.name}_quantized", qvalues)
    if not qparams.blocks:
        # The file holds one scale per channel, and the runtime repeats it for each block at load.
        shape = editor.constant(f"{name}_blocks", np.array([rows, blocks], np.int64))
        scales = editor.apply(node, "Expand", [scales, shape], f"{name}_scales")
    if scales.producer():
        # If constant folding is off, the kernel would get constant weights but computed scales, and
        # return garbage. The Identity makes the weights constant only when the scales are too.
        stored = editor.apply(node, "Identity", [stored], f"{name}_b")
    inputs = [layer.input, stored, scales]
    if (qparams.zero_point != scheme.middle).any():
        zero_points = _unsigned(np.broadcast_to(qparams.zero_point, (1, rows, blocks))[0], scheme)
        inputs.append(editor.constant(f"{name}_zero_point", _bytes(zero_points, scheme)))
    attributes: dict[str, Any] = {"K": layer.fan_in, "N": rows, "bits": scheme.bits}
    attributes |= {"block_size": _block_size(weights), "accuracy_level": INT8_ARITHMETIC}
    product = editor.insert(node, "MatMulNBits", inputs, f"{name}_product", **attributes)
    product.domain, editor.graph.opset_imports[CONTRIB] = CONTRIB, 1
    return product


def _block_size(weights: LayerWeights) -> int:
    if weights.qparams.blocks:
        return weights.qparams.blocks[0]
    columns = weights.qvalues.shape[2]
    return next((n for n in PER_CHANNEL_BLOCKS if columns % n == 0), PER_CHANNEL_BLOCKS[-1])


def _unsigned(qvalues: np.ndarray, scheme: Scheme) -> np.ndarray:
    offset = np.uint8((1 << (scheme.bits - 1)) - scheme.middle)
    return np.asarray(qvalues.view(np.uint8) + offset)


def _bytes(qvalues: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Pack 4-bit values in pairs, with the first in the low half of the byte."""
    if scheme.bits == 8:
        return qvalues
    pairs = qvalues[..., ::2].copy()
    pairs[..., : qvalues.shape[-1] // 2] |= qvalues[..., 1::2] << 4
    return pairs
