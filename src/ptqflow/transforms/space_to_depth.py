"""Fold a 2x2 space-to-depth step into the Conv behind it.

Four slices of every other pixel, joined on the channel axis and convolved, are one Conv with twice
the kernel, stride and padding. That saves two copies of the largest tensor in the model.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.transforms.layers_v1 import layer_of

PHASES = [(0, 0), (0, 1), (1, 0), (1, 1)]


def fold_space_to_depth(model: ir.Model) -> None:
    editor = edit.Editor(model)
    for node in model.graph:
        layer = layer_of(node)
        if layer is None or not _is_simple_conv(layer) or edit.only_consumer(layer.input) is None:
            continue
        found = _phases(layer.input.producer())
        weight = edit.constant(layer.weight)
        if found is None or weight is None:
            continue
        source, phases = found
        outputs, channels, height, width = layer.shape
        spread = np.empty((outputs, channels // 4, 2 * height, 2 * width), np.float32)
        for (row, column), part in zip(phases, np.split(weight, 4, axis=1), strict=True):
            spread[:, :, row::2, column::2] = part
        for key, default in (
            ("kernel_shape", [height, width]),
            ("strides", [1, 1]),
            ("pads", [0] * 4),
        ):
            node.attributes.add(
                ir.AttrInt64s(key, [2 * n for n in edit.attribute(node, key, default)])
            )
        editor.set_constant(node, 1, spread, f"{layer.name}.weight")
        editor.set_input(node, 0, source)


def _is_simple_conv(layer: Layer) -> bool:
    undilated = set(edit.attribute(layer.node, "dilations", [1])) == {1}
    explicit = edit.attribute(layer.node, "auto_pad", "NOTSET") == "NOTSET"
    return layer.is_conv and len(layer.shape) == 4 and layer.groups == 1 and undilated and explicit


def _phases(node: ir.Node | None) -> tuple[ir.Value, list[tuple[int, int]]] | None:
    """The tensor that was cut up, and the first pixel of each quarter of the channels."""
    if node is not None and edit.kind(node) == "SpaceToDepth":
        plain = (
            edit.attribute(node, "blocksize") == 2 and edit.attribute(node, "mode", "DCR") == "DCR"
        )
        return (edit.operand(node), PHASES) if plain else None
    if node is None or edit.kind(node) != "Concat" or edit.attribute(node, "axis") != 1:
        return None
    parts = [_every_other_pixel(edit.operand(node, index)) for index in range(len(node.inputs))]
    phases = [(starts.get(2, -1), starts.get(3, -1)) for _, starts in parts]
    sources = {source for source, _ in parts}
    return (sources.pop(), phases) if len(sources) == 1 and sorted(phases) == PHASES else None


def _every_other_pixel(value: ir.Value) -> tuple[ir.Value, dict[int, int]]:
    """Walk back over slices that take every other element to the end of a spatial axis."""
    found: dict[int, int] = {}
    while edit.kind(node := value.producer()) == "Slice" and node and len(node.inputs) == 5:
        terms = [
            array.tolist() for array in map(edit.constant, node.inputs[1:]) if array is not None
        ]
        if len(terms) != 4:
            break
        starts, ends, axes, steps = terms
        axes = [axis % 4 for axis in axes]
        whole = min(ends) >= np.iinfo(np.int32).max and set(steps) == {2}
        if not whole or not set(axes) <= {2, 3} - found.keys():
            break
        found |= dict(zip(axes, starts, strict=True))
        value = edit.operand(node)
    return value, found
