"""Write rescales into a graph, from the entries that describe them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.transforms.channel_groups import ChannelGroup, find_groups

# Stored plans hold this name, and those of the nodes that it adds.
PER_TOKEN = "level tokens"
# From this opset on, reductions take their axes as an input.
AXES_AS_INPUT = 18

# One rewrite, as the statistics and the plan store it.
Entry = dict[str, Any]


def replay(model: ir.Model, rescales: list[Entry]) -> None:
    apply_all(model, find_groups(model.graph), rescales)


def apply_all(model: ir.Model, groups: list[ChannelGroup], rescales: list[Entry]) -> None:
    """Entries that fit none of the groups are left out."""
    by_readers = {tuple(map(edit.name, group.consumers)): group for group in groups}
    editor = edit.Editor(model)
    for entry in rescales:
        group = by_readers.get(tuple(entry["layers"]))
        if group and (entry["technique"] == PER_TOKEN or len(entry["factors"]) == group.channels):
            apply(editor, group, entry, model.opset_imports[""])


def apply(editor: edit.Editor, group: ChannelGroup, entry: Entry, opset: int) -> None:
    if entry["technique"] == PER_TOKEN:
        _scale_tokens(editor, group, entry["factors"][0], opset)
    else:
        group.divide(editor, np.array(entry["factors"]))


def _scale_tokens(editor: edit.Editor, group: ChannelGroup, usual: float, opset: int) -> None:
    """Put the layers between a division and a multiplication by each token's scale."""
    x, name = group.tensors[0], edit.name(group.tensors[0])
    first = next(node for node in editor.graph if node in group.consumers)

    def reduce(op_type: str) -> ir.Value:
        if opset < AXES_AS_INPUT:
            return editor.apply(first, op_type, [x], f"{name}_extreme", axes=[-1])
        axes = editor.constant(f"{name}_axes", np.array([-1], np.int64))
        return editor.apply(first, op_type, [x, axes], f"{name}_extreme")

    def number(value: float) -> ir.Value:
        return editor.constant(f"{name}_levelling", np.float32(value))

    peaks = [
        editor.apply(first, "Mul", [reduce(op_type), number(sign / usual)], f"{name}_peak")
        for op_type, sign in (("ReduceMax", 1), ("ReduceMin", -1))
    ]
    factor = editor.apply(first, "Max", [*peaks, number(1)], f"{name}_loudness")
    quiet = editor.apply(first, "Div", [x, factor], f"{name}_levelled")
    quiet.type, quiet.shape = x.type, x.shape
    for consumer in group.consumers:
        consumer.replace_input_with(0, quiet)
        product = consumer.outputs[0]
        restored = editor.append_to(product, "Mul", [factor], f"{product.name}_restored")
        editor.substitute(product, restored, except_in=[edit.producer(restored)])
    group.tensors[0] = quiet
