"""Split ONNX Runtime's fused operators into plain layers and Gathers, which can be quantized.

The runtime fuses the nodes again if they stay float. Attention becomes a MatMul for its projection,
and a fused MultiHeadAttention for the rest. Each function in `REWRITES` returns the values that
replace the node's outputs, or None if it does not support the node, which then stays fused.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.transforms.cleanup import inherit_name

CONTRIB = "com.microsoft"
# The activations that FusedConv and FusedGemm may hold, each with the names of its parameters.
ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": (),
}


class _Rewrite:
    """Builds the nodes that replace one fused node."""

    def __init__(self, editor: edit.Editor, node: ir.Node) -> None:
        self.editor, self.node, self.name = editor, node, edit.name(node)

    def input(self, index: int) -> ir.Value | None:
        return edit.optional(self.node, index)

    def add(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> ir.Node:
        name, hint = f"{self.name}_{kind.lower()}", f"{self.name}_constant"
        values = [self.editor.constant(hint, x) if isinstance(x, np.ndarray) else x for x in inputs]
        return self.editor.insert(self.node, kind, values, name, outputs, **attributes)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.add(kind, *inputs, **attributes).outputs[0]

    def layer(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add the main node, such as a FusedConv's Conv. It later takes the fused node's name."""
        self.layer_node = self.add(kind, *inputs, **attributes)
        return self.layer_node.outputs[0]

    def attributes(self, *keys: str) -> dict[str, Any]:
        return {key: self.node.attributes[key] for key in keys if key in self.node.attributes}

    def is_used(self, index: int) -> bool:
        outputs = self.node.outputs[index : index + 1]
        return any(value.uses() or value.is_graph_output() for value in outputs)


Results = list[ir.Value | None] | None


def unfuse_layers(model: ir.Model) -> int:
    """Return the number of nodes that were split."""
    editor, count = edit.Editor(model), 0
    for node in model.graph:
        if node.domain != CONTRIB or node.op_type not in REWRITES:
            continue
        index, build = REWRITES[node.op_type]
        weight = edit.operand(node, index).const_value
        if weight is None or weight.dtype != ir.DataType.FLOAT or len(weight.shape) < 2:
            continue
        rewrite = _Rewrite(editor, node)
        if results := build(rewrite):
            for old, new in zip(node.outputs, results, strict=False):
                if new is not None:
                    new.type, new.shape = old.type, old.shape
                    editor.substitute(old, new)
            editor.remove(node)
            inherit_name(rewrite.layer_node, node)
            count += 1
    return count


def _conv(r: _Rewrite) -> Results:
    if (activation := edit.attribute(r.node, "activation")) not in (None, *ACTIVATIONS):
        return None
    attributes = r.attributes("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    y = r.layer("Conv", *filter(None, r.node.inputs[:3]), **attributes)
    y = y if r.input(3) is None else r.op("Add", y, r.input(3))
    terms = edit.attribute(r.node, "activation_params", ())
    if activation == "Clip":
        return [r.op("Clip", y, *(np.array(term, np.float32) for term in terms))]
    if activation is None:
        return [y]
    return [r.op(activation, y, **dict(zip(ACTIVATIONS[activation], terms, strict=False)))]


def _gemm(r: _Rewrite) -> Results:
    if (activation := edit.attribute(r.node, "activation")) not in ACTIVATIONS:
        return None
    attributes = r.attributes("alpha", "beta", "transA", "transB")
    y = r.layer("Gemm", *filter(None, r.node.inputs), **attributes)
    terms = {key: edit.attribute(r.node, f"activation_{key}") for key in ACTIVATIONS[activation]}
    return [r.op(activation, y, **{key: t for key, t in terms.items() if t is not None})]


def _matmul(r: _Rewrite) -> Results:
    x, weight = edit.operand(r.node), edit.operand(r.node, 1)
    if any(edit.attribute(r.node, key) for key in ("transBatchA", "transBatchB")):
        return None
    if edit.attribute(r.node, "transA"):
        if x.shape is None or (rank := len(x.shape)) < 2:
            return None
        x = r.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
    alpha, is_transposed = edit.attribute(r.node, "alpha", 1.0), edit.attribute(r.node, "transB")
    if alpha == 1 and not is_transposed:
        return [r.layer("MatMul", x, weight)]
    matrix = np.asarray(edit.constant(weight)) * np.float32(alpha)
    return [r.layer("MatMul", x, matrix.swapaxes(-1, -2) if is_transposed else matrix)]


def _attention(r: _Rewrite) -> Results:
    x, weight, mask, past = edit.operand(r.node), edit.operand(r.node, 1), r.input(3), r.input(4)
    if any(edit.attribute(r.node, key) for key in ("do_rotary", "past_present_share_buffer")):
        return None
    if mask is not None and not _is_supported_mask(mask, x):
        return None
    thirds = [np.asarray(edit.constant(weight)).shape[1] // 3] * 3
    widths = np.array(edit.attribute(r.node, "qkv_hidden_sizes") or thirds, np.int64)
    qkv = r.layer("MatMul", x, weight)
    qkv = qkv if r.input(2) is None else r.op("Add", qkv, r.input(2))
    parts = r.add("Split", qkv, widths, outputs=3, axis=-1).outputs
    past_key_and_value = [r.op("Gather", past, np.array(n, np.int64)) for n in (0, 1) if past]
    inputs = [*parts, None, mask, r.input(5), *past_key_and_value]
    while inputs[-1] is None:
        inputs.pop()
    attributes = r.attributes("num_heads", "scale", "mask_filter_value")
    attributes |= r.attributes("unidirectional") if edit.attribute(r.node, "unidirectional") else {}
    outputs = 3 if r.is_used(1) or past else 1
    heads = r.add("MultiHeadAttention", *inputs, outputs=outputs, **attributes)
    heads.domain = CONTRIB
    y, *present = heads.outputs
    if not r.is_used(1):
        return [y]
    stacked = (r.op("Unsqueeze", part, np.array([0], np.int64)) for part in present)
    return [y, r.op("Concat", *stacked, axis=0)]


def _is_supported_mask(mask: ir.Value, x: ir.Value) -> bool:
    """Return whether MultiHeadAttention accepts this mask: sequence lengths, or a flag per token.

    Unlike Attention, it does not accept start and end positions, or one flag for all tokens.
    """
    if edit.kind(mask.producer()) in ("ReduceSum", f"{CONTRIB}.EmbedLayerNormalization"):
        return True
    while mask.shape is None and edit.kind(mask.producer()) == "Cast":
        mask = edit.operand(edit.producer(mask))
    if mask.shape is None or (len(mask.shape) > 1 and mask.shape[-1] == 1):
        return False
    return len(mask.shape) in (2, 3) or (x.shape is not None and list(mask.shape) == [x.shape[0]])


def _embedding(r: _Rewrite) -> Results:
    ids, segments, word_table, position_table, segment_table = map(r.input, range(5))
    gain, bias, mask, positions = map(r.input, range(5, 9))
    one, two = np.array([1], np.int64), np.array([2], np.int64)
    x = r.layer("Gather", word_table, ids)
    if segments is not None and segment_table is not None:
        x = r.op("Add", x, r.op("Gather", segment_table, segments))
    if positions is None:
        length = r.op("Squeeze", r.op("Slice", r.op("Shape", ids), one, two))
        positions = r.op("Range", np.array(0, np.int64), length, np.array(1, np.int64))
    terms = x, r.op("Gather", position_table, positions), gain, bias
    outputs = 4 if r.is_used(2) else 1
    norm = r.add("SkipLayerNormalization", *terms, outputs=outputs, **r.attributes("epsilon"))
    norm.domain, lengths = CONTRIB, None
    if r.is_used(1):
        flags = r.op("Sub", ids, ids) if mask is None else mask
        lengths = r.op("ReduceSum", flags, one, keepdims=0)
    return [norm.outputs[0], lengths, norm.outputs[-1] if r.is_used(2) else None]


# Maps each fused operator to the index of its weight input, and the function that splits it.
REWRITES: dict[str, tuple[int, Callable[[_Rewrite], Results]]] = {
    "FusedConv": (1, _conv),
    "FusedGemm": (1, _gemm),
    "FusedMatMul": (1, _matmul),
    "TransposeMatMul": (1, _matmul),
    "Attention": (1, _attention),
    "EmbedLayerNormalization": (2, _embedding),
}
