"""Rewrite a Resize or Pad that has `axes`, so that its scales, sizes or pads cover every axis.

Around integer Convs, ONNX Runtime moves the channels to the last axis. It then reorders the scales
or pads as if they covered every axis, which is wrong when the node has `axes`.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit

# Input positions of Resize, and of Pad.
ROI, SCALES, SIZES = 1, 2, 3
PADS, PAD_AXES = 1, 3


def expand_axes(model: ir.Model) -> bool:
    """Expand `axes`, and return True on any change. The caller should then fold constants."""
    editor, changed = edit.Editor(model), False
    for node in list(model.graph):
        if edit.kind(node) == "Resize" and "axes" in node.attributes:
            expanded = _expand_resize(editor, node)
        elif edit.kind(node) == "Pad" and edit.optional(node, PAD_AXES) is not None:
            expanded = _expand_pad(editor, node)
        elif edit.kind(node) == "CenterCropPad" and "axes" in node.attributes:
            expanded = False  # ONNX Runtime makes it a Pad with `axes`, which has the same bug.
        else:
            continue
        if not expanded:
            _block_layout_change(editor, node)
        changed = True
    return changed


def _expand_resize(editor: edit.Editor, node: ir.Node) -> bool:
    x, by_size = edit.operand(node), _has_input(node, SIZES)
    # Without `axes`, a policy that keeps the aspect ratio would resize batch and channels too.
    keeps_ratio = edit.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
    if x.shape is None or _has_input(node, ROI) or (by_size and keeps_ratio):
        return False
    if by_size:
        unchanged = editor.apply(node, "Shape", [x], f"{node.name}_shape")
    else:
        unchanged = editor.constant(f"{node.name}_ones", np.ones(len(x.shape), np.float32))
    axes = np.array(node.attributes.pop("axes").value, np.int64)
    _scatter(editor, node, SIZES if by_size else SCALES, unchanged, axes)
    return True


def _expand_pad(editor: edit.Editor, node: ir.Node) -> bool:
    shape, axes = edit.operand(node).shape, edit.constant(node.inputs[PAD_AXES])
    if shape is None or axes is None:
        return False
    starts = axes.astype(np.int64) % len(shape)
    zeros = editor.constant(f"{node.name}_zeros", np.zeros(2 * len(shape), np.int64))
    _scatter(editor, node, PADS, zeros, np.concatenate([starts, starts + len(shape)]))
    editor.set_input(node, PAD_AXES, None)
    node.resize_inputs(PAD_AXES)
    return True


def _has_input(node: ir.Node, index: int) -> bool:
    """Tell whether an optional input is set. Exporters write an empty constant to omit an input."""
    value = edit.optional(node, index)
    return value is not None and (value.const_value is None or value.const_value.size > 0)


def _scatter(
    editor: edit.Editor, node: ir.Node, index: int, defaults: ir.Value, positions: np.ndarray
) -> None:
    """Expand input `index` to full length: its values go to `positions` among the `defaults`."""
    inputs = [defaults, editor.constant(f"{node.name}_places", positions), node.inputs[index]]
    editor.set_input(node, index, editor.apply(node, "ScatterElements", inputs, f"{node.name}_all"))


def _block_layout_change(editor: edit.Editor, node: ir.Node) -> None:
    """Flatten and restore the node's input, which keeps ONNX Runtime from moving its axes."""
    x = edit.operand(node)
    shape = editor.apply(node, "Shape", [x], f"{node.name}_shape")
    flat = editor.apply(node, "Flatten", [x], f"{node.name}_flat")
    node.replace_input_with(0, editor.apply(node, "Reshape", [flat, shape], f"{node.name}_input"))
