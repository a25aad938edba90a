"""Translate a Q/DQ model into a .tflite file with the same integers, scales and zero points.

A float model gives a float file. Translating one also shows, before calibration, what is missing.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from ptqflow.backends.litert import elementwise, flatbuffer, kernels, layers, movement, tensors
from ptqflow.backends.litert.source import Source, UnwritableError
from ptqflow.backends.litert.tensors import Shape
from ptqflow.backends.litert.views import View, channels_last, pick
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.signature import port_of
from ptqflow.utils.errors import InputError, listing

Writer = Callable[[Source, ir.Node], View | list[View]]
RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
WRITERS: dict[str, Writer] = {
    "Conv": layers.conv,
    "ConvTranspose": layers.conv_transpose,
    **dict.fromkeys(("Gemm", "MatMul"), layers.dense),
    **dict.fromkeys(("AveragePool", "MaxPool"), layers.pool),
    **dict.fromkeys(elementwise.REDUCTIONS, elementwise.reduction),
    **dict.fromkeys(elementwise.BINARY, elementwise.binary),
    **dict.fromkeys(("BatchNormalization", "Div", "HardSigmoid", "Neg"), elementwise.affine),
    **dict.fromkeys(elementwise.FUNCTIONS, elementwise.function),
    **dict.fromkeys(("Clip", "Relu"), elementwise.clamp),
    **dict.fromkeys(("LogSoftmax", "Softmax"), elementwise.softmax),
    "LeakyRelu": elementwise.leaky_relu,
    "Pow": elementwise.square,
    "ArgMax": elementwise.arg_max,
    **dict.fromkeys(RESHAPING, movement.reshape),
    **dict.fromkeys(("Expand", "Tile"), movement.repeat),
    "Cast": movement.cast,
    "Concat": movement.concat,
    "DepthToSpace": movement.depth_to_space,
    "Gather": movement.gather,
    "Pad": movement.pad,
    "Resize": movement.resize,
    "Slice": movement.slices,
    "SpaceToDepth": movement.space_to_depth,
    "Split": movement.split,
    "Transpose": movement.transpose,
}


class Tflite(NamedTuple):
    content: bytes
    # How to transpose each of the ONNX model's inputs for the file. Outputs keep ONNX's axes.
    input_axes: dict[str, Shape]


def write_tflite(model: ir.Model, samples: Samples | None = None) -> Tflite:
    """A free batch axis becomes 1. Any other free size is that of `samples`."""
    source, inputs = translate(model, samples)
    ports, outputs = {view.tensor for view in inputs.values()}, {}
    for value in source.model.graph.outputs:
        y = source.view(value).stored(range(len(source.shape(value))))
        if y in ports or not y.operator:  # Each output needs a tensor of its own, for its name.
            y = tensors.move("RESHAPE", [y, tensors.integers(y.shape)], y.shape)
        outputs[edit.name(value)] = y
        ports.add(y)
    floats = [tensor for tensor in flatbuffer.needed_for(ports) if tensor.dtype == "float32"]
    if source.grids and floats:
        raise InputError(
            f"LiteRT needs integers throughout, and {floats[0].name or 'an input'} is float.\n"
            "Remove outputs that only copy an input, and quantize with the target litert."
        )
    content = flatbuffer.serialize({name: view.tensor for name, view in inputs.items()}, outputs)
    return Tflite(content, {name: view.order for name, view in inputs.items()})


def translate(model: ir.Model, samples: Samples | None) -> tuple[Source, dict[str, View]]:
    """Return the written graph and its inputs, or refuse all nodes that are lacking at once."""
    for port in map(port_of, model.graph.inputs):
        if port.dtype not in ("float32", "uint8"):
            raise InputError(
                f"Target litert takes only float32 and uint8 inputs, unlike {port}.\n"
                "Fix the input's value with model.pin, or export the model with float32 inputs."
            )
    source = Source(model, input_shapes(model, samples))
    graph = source.model.graph
    if constants := [edit.name(v) for v in graph.outputs if source.array(v) is not None]:
        raise InputError(
            f"Target litert cannot write a constant output, such as {listing(constants)}.\n"
            "Export the model without it, and keep its values in your code."
        )
    for value in graph.inputs:
        source.views[value] = _blank(source, value, _is_picture(source, value))
    matches = filter(kernels.is_one_operator, find_patterns(graph))
    patterns = {node: match for match in matches for node in match.nodes}
    missing = defaultdict(list)
    for node in (node for node in graph if node not in source.fixed):
        try:
            if match := patterns.get(node):
                views = [elementwise.pattern(source, match)]
            else:
                views = _write(source, node)
        except UnwritableError as error:
            missing[f"{edit.kind(node)} {error}".strip()].append(edit.name(node))
            views = [_blank(source, value) for value in node.outputs if value.name]
        for value, view in zip(node.outputs, views, strict=False):
            source.views[value] = view
            view.tensor.name = view.tensor.name or edit.name(value)
    if missing:
        kinds = "; ".join(f"{kind} ({listing(names, 2)})" for kind, names in missing.items())
        raise InputError(
            f"Target litert has no integer operator for {kinds}.\n"
            "Export the model without these nodes, or choose a target that can keep them float."
        )
    return source, {edit.name(value): source.views[value] for value in graph.inputs}


def _write(source: Source, node: ir.Node) -> list[View]:
    if (writer := WRITERS.get(edit.kind(node))) is None:
        raise UnwritableError
    x = node.outputs[0] if node.op_type != "ArgMax" else edit.operand(node)
    if not (node.op_type in RESHAPING or source.is_float(x) or node in source.on_pixels):
        raise UnwritableError("on integers or flags")
    if any(0 in source.shape(value) for value in node.outputs if value.name):
        raise UnwritableError("with an empty result")
    written = writer(source, node)
    return written if isinstance(written, list) else [written]


def _blank(source: Source, value: ir.Value, is_picture: bool = False) -> View:
    shape = source.shape(value)
    order = channels_last(4) if is_picture else tuple(range(len(shape)))
    return View(tensors.blank(pick(shape, order), source.grids.get(value)), shape, order)


def _is_picture(source: Source, value: ir.Value) -> bool:
    """An input is NCHW if it has four axes, and a Conv or pool reads them in that order.

    So is one whose height and width are cut into blocks, which is how exporters unshuffle pixels.
    """
    reached = {value} if len(source.shape(value)) == 4 else set()
    for node in source.model.graph:
        if node.op_type == "Reshape" and node.inputs[0] in reached:
            blocks = source.shape(node.outputs[0])
            if len(blocks) == 6 and blocks[:2] == source.shape(value)[:2]:
                return True
        if node.op_type not in (*RESHAPING, "Shape", "Transpose") and reached & {*node.inputs}:
            if "Conv" in node.op_type or "Pool" in node.op_type:
                return True
            reached.update(node.outputs)
    return False


def input_shapes(model: ir.Model, samples: Samples | None) -> dict[str, Shape]:
    shapes = {}
    for value in model.graph.inputs:
        port = port_of(value)
        if value.is_initializer():
            raise InputError(
                f"A .tflite file has no optional inputs, and {port} is one.\n"
                "Fix the input's value with model.pin."
            )
        fed = {sizes[port.name] for sizes in samples.shapes} if samples else set()
        found = {port.shape} if port.shape is not None and port.is_fixed else fed
        has_batch = not port.shape or isinstance(port.shape[0], str)
        choices = {(1, *shape[1:]) if has_batch and shape else shape for shape in found}
        if len(choices) != 1:
            raise InputError(
                f"A .tflite file has fixed sizes, and the samples give no single one for {port}.\n"
                "Set export.input_shapes, or give samples of one size."
            )
        shapes[port.name] = tuple(map(int, choices.pop()))
    return shapes
