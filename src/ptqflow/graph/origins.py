"""Trace each element of a concatenated output, such as boxes with scores, to its source tensor.

The source tensors are called origins, and each gets a number. The nodes that concatenate and
reshape the origins are copied, and the copies run on tensors filled with those numbers. The result
has the output's shape and gives each element's origin, even if a length depends on the data.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit, roles
from ptqflow.graph.feeding import scored_outputs

SUFFIX = "/ptqflow.origins"
# The first opset with Expand, which the trace needs.
EXPAND_OPSET = 8
# Evaluation measures an SQNR for each origin. To bound that work, a tensor that joins more than
# MAX_ORIGINS origins counts as a single origin.
MAX_ORIGINS = 1024
PICKING = frozenset({"Compress", "GatherElements", "GatherND"})
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
# These operators leave each element at its position.
ELEMENTWISE = ARITHMETIC | {"Cast", "Clip", "Identity", "Relu"}


class _Trace(NamedTuple):
    names: list[str]
    # Indices into `names`, in the shape of the traced value.
    tensor: ir.Value


def with_origins(original: ir.Model) -> tuple[ir.Model, dict[str, list[str]]]:
    """Return a copy of the model that also outputs origin numbers, and the names of the origins.

    A concatenated output "y" gets the extra output "y" + SUFFIX. A number n there means that the
    element came from the tensor `names["y"][n]`.
    """
    model = original.clone()
    common.InlinePass()(model)
    if model.opset_imports.get("", 0) < EXPAND_OPSET:
        return model, {}
    editor, traces, names = edit.Editor(model), dict[ir.Value, _Trace](), {}
    reaching, tail = set(scored_outputs(model.graph)), []
    for node in reversed(model.graph):
        if not reaching.isdisjoint(node.outputs):
            tail.append(node)
            reaching.update(edit.operand(node, index) for index in _carried_inputs(node))
    for node in reversed(tail):
        _follow(editor, node, traces)
    for output in dict.fromkeys(scored_outputs(model.graph)):
        trace = traces.get(output)
        if trace and (output.dtype is None or output.dtype.is_floating_point()):
            name = edit.name(output)
            port = editor.apply(None, "Cast", [trace.tensor], name + SUFFIX, to=ir.DataType.UINT16)
            port.type = ir.TensorType(ir.DataType.UINT16)
            model.graph.outputs.append(port)
            names[name] = trace.names
    return model, names


def _follow(editor: edit.Editor, node: ir.Node, traces: dict[ir.Value, _Trace]) -> None:
    """Add a trace for each of the node's outputs, if their elements have several origins."""

    def op(kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return editor.apply(None, kind, inputs, "origins", **attributes)

    carried, inputs, names = _carried_inputs(node), list(node.inputs), list[str]()
    if len(carried) < 2 and not any(inputs[index] in traces for index in carried):
        return
    for index in carried:
        source = edit.operand(node, index)
        first = op("Constant", value=ir.tensor(np.asarray(len(names), np.float32)))
        if trace := traces.get(source):
            inputs[index] = op("Add", trace.tensor, first)
        else:
            inputs[index] = op("Expand", first, op("Shape", source))
        names += trace.names if trace else [edit.name(source)]
    if len(names) > MAX_ORIGINS:
        return
    if edit.kind(node) in ELEMENTWISE:
        results = [op("Expand", inputs[carried[0]], op("Shape", node.outputs[0]))]
    else:
        copy = editor.insert(None, node.op_type, inputs, "origins", len(node.outputs))
        copy.attributes.update(node.attributes)
        results = list(copy.outputs)
    for value, tensor in zip(node.outputs, results, strict=True):
        traces[value] = _Trace(names, tensor)


def _carried_inputs(node: ir.Node) -> list[int]:
    """Return the positions of the inputs to trace: each output element comes from one of them."""
    kind = edit.kind(node)
    if kind == "Concat":
        return list(range(len(node.inputs)))
    if kind in ("ScatterND", "ScatterElements"):
        return [0, 2] if edit.attribute(node, "reduction", "none") == "none" else []
    if kind in ARITHMETIC:
        varying = [n for n in (0, 1) if not edit.is_constant(edit.operand(node, n))]
        return varying if len(varying) == 1 else []
    moves = roles.moves_values(node) and kind != "MaxPool"
    return [0] if moves or kind in PICKING or kind in ELEMENTWISE else []
