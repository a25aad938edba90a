"""Make a quantized model take and give integers, as a chip's camera and memory do."""

import json
from typing import Any

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.fingerprint import stamp
from ptqflow.utils.errors import InputError

# The key in the model's metadata for each input's and output's type, scale and zero point.
SCALES_KEY = "ptqflow.integer_io"


def with_integer_io(original: ir.Model) -> ir.Model:
    """Drop the first QuantizeLinear of each float input, and each output's DequantizeLinear."""
    model = original.clone()
    editor, graph = edit.Editor(model), model.graph
    scales: dict[str, Any] = {"formula": "real = scale * (integer - zero_point)"}
    scales |= {"inputs": {}, "outputs": {}}
    for value in filter(_is_float, graph.inputs):
        # A node that reads only the shape does not mind the type.
        nodes = [node for node in value.consumers() if edit.kind(node) not in ("Shape", "Size")]
        grids = [_grid(node, "QuantizeLinear", f"Input {value.name}") for node in nodes]
        if value.is_graph_output() or any(grid != grids[0] for grid in grids):
            raise _not_quantized(f"Input {value.name}")
        for node in nodes:
            value.type = ir.TensorType(ir.DataType[grids[0]["dtype"].upper()])
            scales["inputs"][value.name] = grids[0]
            editor.bypass(node, value)
    for value in list(filter(_is_float, graph.outputs)):
        name = edit.name(value)
        grid = _grid(value.producer(), "DequantizeLinear", f"Output {name}")
        scales["outputs"][name] = grid
        node, value.name = edit.producer(value), editor.fresh(f"{name}_float")
        codes = edit.operand(node)
        if codes.is_graph_input() or codes.is_graph_output() or codes.is_initializer():
            codes = editor.append_to(codes, "Identity", [], f"{name}_copy")
        codes.name, codes.shape = name, value.shape
        codes.type = ir.TensorType(ir.DataType[grid["dtype"].upper()])
        graph.outputs[graph.outputs.index(value)] = codes
        if not value.uses():
            editor.remove(node)
    model.metadata_props[SCALES_KEY] = json.dumps(scales)
    return stamp(model)


def _is_float(value: ir.Value) -> bool:
    return not value.is_initializer() and (value.dtype is None or value.dtype.is_floating_point())


def _grid(node: ir.Node | None, kind: str, port: str) -> dict[str, Any]:
    """Return the type, scale and zero point of a node that has to be of this `kind`."""
    if node is None or edit.kind(node) != kind:
        raise _not_quantized(port)
    scale, zero_point = (edit.constant(edit.optional(node, index)) for index in (1, 2))
    if scale is None or zero_point is None or scale.size > 1 or zero_point.dtype.kind not in "iu":
        raise _not_quantized(port)
    return {"dtype": zero_point.dtype.name, "scale": scale.item(), "zero_point": zero_point.item()}


def _not_quantized(port: str) -> InputError:
    return InputError(
        f"{port} is not quantized on one scale, so integer_io cannot apply.\n"
        "Choose a chip's target, such as npu or qnn, and keep the first and last nodes static."
    )
