"""Apply to a graph the rescales that calibration chose.

A rescale is equalization, SmoothQuant or per-token scaling. Each evens out a tensor's range before
it is quantized, and leaves the float model's outputs unchanged.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.transforms.channel_groups import ChannelGroup, find_groups

# The "technique" of a per-token rescale. Stored plans depend on this string, and on the tensor
# names in `_scale_tokens`.
PER_TOKEN = "level tokens"
# The "technique" that rescales the result of squeeze-and-excitation apart from its input.
EXCITATION = "rescale excitation"
# From this opset on, reductions take their axes as an input.
AXES_AS_INPUT = 18

# A stored rescale has the keys "technique", "layers" (the consumers' names) and "factors".
Rescale = dict[str, Any]


def replay(model: ir.Model, rescales: list[Rescale]) -> None:
    """Apply stored rescales in place. Skip an entry whose layers match no `ChannelGroup`."""
    by_consumers = {tuple(map(edit.name, g.consumers)): g for g in find_groups(model.graph)}
    editor = edit.Editor(model)
    for entry in rescales:
        group = by_consumers.get(tuple(entry["layers"]))
        if group and (entry["technique"] == PER_TOKEN or len(entry["factors"]) == group.channels):
            apply(editor, group, entry, model.opset_imports[""])


def apply(editor: edit.Editor, group: ChannelGroup, entry: Rescale, opset: int) -> None:
    if entry["technique"] == PER_TOKEN:
        _scale_tokens(editor, group, entry, opset)
    elif entry["technique"] == EXCITATION:
        group.divide_excitation(editor, np.array(entry["factors"]))
    else:
        group.divide(editor, np.array(entry["factors"]))


def _scale_tokens(editor: edit.Editor, group: ChannelGroup, entry: Rescale, opset: int) -> None:
    """Scale down each outlier token until its largest magnitude is the usual peak.

    The outputs of the group's layers are scaled back up by the same factor.
    """
    x, name = group.tensors[0], edit.name(group.tensors[0])
    usual_peak = entry["factors"][0]
    first = next(node for node in editor.graph if node in group.consumers)

    def reduce(op_type: str) -> ir.Value:
        if opset < AXES_AS_INPUT:
            return editor.apply(first, op_type, [x], f"{name}_extreme", axes=[-1])
        axes = editor.constant(f"{name}_axes", np.array([-1], np.int64))
        return editor.apply(first, op_type, [x, axes], f"{name}_extreme")

    def number(value: float) -> ir.Value:
        return editor.constant(f"{name}_levelling", np.float32(value))

    def peak(op_type: str, usual: float) -> ir.Value:
        return editor.apply(first, "Mul", [reduce(op_type), number(1 / usual)], f"{name}_peak")

    peaks = [peak("ReduceMax", usual_peak)]
    if not entry.get("positive_peaks"):
        peaks.append(peak("ReduceMin", -usual_peak))
    factor = editor.apply(first, "Max", [*peaks, number(1)], f"{name}_loudness")
    scaled = editor.apply(first, "Div", [x, factor], f"{name}_levelled")
    scaled.type, scaled.shape = x.type, x.shape
    for consumer in group.consumers:
        consumer.replace_input_with(0, scaled)
        product = consumer.outputs[0]
        restored = editor.append_to(product, "Mul", [factor], f"{product.name}_restored")
        editor.substitute(product, restored, except_in=[edit.producer(restored)])
    group.tensors[0] = scaled
