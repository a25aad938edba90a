"""Give every Conv, ConvTranspose and Gemm the form that integer kernels take.

1. Gemm's alpha and beta are folded into its weights and bias.
2. A bias that is not a per-channel constant becomes an Add after the node.
3. A zero Pad before a Conv is folded into the Conv's pads.
4. Layers that share a bias each get a copy, since a quantized bias depends on its layer's scales.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.layer import layers_of


def standardize_layers(model: ir.Model) -> None:
    editor = edit.Editor(model)
    for node in model.graph:
        if edit.kind(node) not in ("Conv", "ConvTranspose", "Gemm"):
            continue
        weight = edit.operand(node, 1).const_value
        if weight is None or weight.dtype != ir.DataType.FLOAT:
            continue
        if node.op_type == "Gemm":
            _standardize_gemm(editor, node, weight.numpy())
        elif (bias := edit.optional(node, 2)) is not None and bias.const_value is None:
            axes = editor.constant(f"{node.name}.axes", np.arange(1, len(weight.shape) - 1))
            _detach_bias(editor, node, editor.apply(node, "Unsqueeze", [bias, axes], "bias"))
        if node.op_type == "Conv":
            _absorb_padding(editor, node)
    for layer in layers_of(model.graph):
        layer.store(editor, bias=layer.bias())


def _standardize_gemm(editor: edit.Editor, node: ir.Node, weight: np.ndarray) -> None:
    alpha, beta = (np.float32(edit.attribute(node, key, 1.0)) for key in ("alpha", "beta"))
    for key in ("alpha", "beta"):
        node.attributes.pop(key, None)
    if alpha != 1:
        editor.set_constant(node, 1, weight * alpha, f"{node.name}.weight")
    if (bias := edit.optional(node, 2)) is None:
        return
    channels = weight.shape[0 if edit.attribute(node, "transB") else 1]
    array = edit.constant(bias)
    if array is not None and (array.ndim < 2 or len(array) == 1):
        by_channel = np.broadcast_to(array.reshape(-1) * beta, channels).copy()
        editor.set_constant(node, 2, by_channel, f"{node.name}.bias")
        return
    if beta != 1:
        bias = editor.apply(node, "Mul", [bias, editor.constant("beta", beta)], "bias")
    _detach_bias(editor, node, bias)


def _detach_bias(editor: edit.Editor, node: ir.Node, bias: ir.Value) -> None:
    product = node.outputs[0]
    total = editor.append_to(product, "Add", [bias], f"{product.name}_biased")
    editor.substitute(product, total, except_in=[edit.producer(total)])
    editor.set_input(node, 2, None)
    node.resize_inputs(2)


def _absorb_padding(editor: edit.Editor, conv: ir.Node) -> None:
    pad = edit.operand(conv).producer()
    if pad is None or edit.kind(pad) != "Pad" or edit.optional(pad, 3) is not None:
        return
    amounts, fill = edit.constant(pad.inputs[1]), edit.optional(pad, 2)
    is_constant_mode = edit.attribute(pad, "mode", "constant") == "constant"
    pads_with_zeros = is_constant_mode and (fill is None or edit.scalar(fill) == 0)
    has_explicit_pads = edit.attribute(conv, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if amounts is None or not pads_with_zeros or not has_explicit_pads:
        return
    amounts = amounts.reshape(2, -1)
    if amounts.min() < 0 or amounts[:, :2].any():
        return
    pads = amounts[:, 2:].reshape(-1) + np.array(edit.attribute(conv, "pads", 0))
    conv.attributes.pop("auto_pad", None)
    conv.attributes.add(ir.AttrInt64s("pads", pads.tolist()))
    editor.set_input(conv, 0, edit.operand(pad))


def untie_tables(model: ir.Model) -> int:
    """Copy each embedding table that is also a layer's weight. Return the number of copies.

    Gathers read the copy, so that a change to the layer's weights does not affect them.
    Quantization can later make the Gathers and the layer share one tensor again.
    """
    editor, count = edit.Editor(model), 0
    for layer in layers_of(model.graph):
        weight = layer.weight
        lookups = [n for n, index in weight.uses() if edit.kind(n) == "Gather" and index == 0]
        if lookups and (table := edit.constant(weight)) is not None:
            copy = editor.constant(f"{weight.name}_table", table)
            for node in lookups:
                node.replace_input_with(0, copy)
            count += 1
    return count
