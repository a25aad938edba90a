"""Fold a 2x2 space-to-depth step, such as YOLO's Focus layer, into the Conv after it.

Space-to-depth moves the four pixels of each 2x2 block into channels, often with Slices and a
Concat. A Conv of that result equals a Conv of the original image with twice the kernel size, stride
and padding. Folding saves the time that the Slices and the Concat spend copying the image.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.layer import Layer

# A phase is the (row, column) of a pixel within its 2x2 block.
PHASES = [(0, 0), (0, 1), (1, 0), (1, 1)]


def fold_space_to_depth(model: ir.Model) -> None:
    editor = edit.Editor(model)
    for node in model.graph:
        layer = Layer.of(node)
        if layer is None or not _is_simple_conv(layer) or edit.only_consumer(layer.input) is None:
            continue
        if (match := _phases(layer.input.producer())) is None:
            continue
        (source, phases), weight = match, np.asarray(edit.constant(layer.weight))
        outputs, channels, height, width = layer.shape
        interleaved = np.empty((outputs, channels // 4, 2 * height, 2 * width), np.float32)
        for (row, column), part in zip(phases, np.split(weight, 4, axis=1), strict=True):
            interleaved[:, :, row::2, column::2] = part
        defaults = {"kernel_shape": [height, width], "strides": [1, 1], "pads": [0] * 4}
        for key, default in defaults.items():
            doubled = [2 * n for n in edit.attribute(node, key, default)]
            node.attributes.add(ir.AttrInt64s(key, doubled))
        editor.set_constant(node, 1, interleaved, f"{layer.name}.weight")
        editor.set_input(node, 0, source)


def _is_simple_conv(layer: Layer) -> bool:
    undilated = set(edit.attribute(layer.node, "dilations", [1])) == {1}
    explicit = edit.attribute(layer.node, "auto_pad", "NOTSET") == "NOTSET"
    return layer.is_conv and len(layer.shape) == 4 and layer.groups == 1 and undilated and explicit


def _phases(node: ir.Node | None) -> tuple[ir.Value, list[tuple[int, int]]] | None:
    """Return the input of a space-to-depth step, and the phase of each quarter of its output."""
    if node is not None and edit.kind(node) == "SpaceToDepth":
        size, mode = edit.attribute(node, "blocksize"), edit.attribute(node, "mode", "DCR")
        return (edit.operand(node), PHASES) if size == 2 and mode == "DCR" else None
    if node is None or edit.kind(node) != "Concat" or edit.attribute(node, "axis") != 1:
        return None
    parts = [_every_other_pixel(edit.operand(node, index)) for index in range(len(node.inputs))]
    phases = [(starts.get(2, -1), starts.get(3, -1)) for _, starts in parts]
    sources = {source for source, _ in parts}
    return (sources.pop(), phases) if len(sources) == 1 and sorted(phases) == PHASES else None


def _every_other_pixel(value: ir.Value) -> tuple[ir.Value, dict[int, int]]:
    """Walk back through Slices of step 2. Return their input, and their start on each axis."""
    start_by_axis: dict[int, int] = {}
    while edit.kind(node := value.producer()) == "Slice" and node and len(node.inputs) == 5:
        terms = [a.tolist() for a in map(edit.constant, node.inputs[1:]) if a is not None]
        if len(terms) != 4:
            break
        starts, ends, axes, steps = terms
        axes = [axis % 4 for axis in axes]
        is_every_other = min(ends) >= np.iinfo(np.int32).max and set(steps) == {2}
        if not is_every_other or not set(axes) <= {2, 3} - start_by_axis.keys():
            break
        start_by_axis |= dict(zip(axes, starts, strict=True))
        value = edit.operand(node)
    return value, start_by_axis
