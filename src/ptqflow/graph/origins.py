"""Trace each element of a joined output, such as boxes with scores, to its source tensor.

The nodes that join and move the values are copied, and the copies run on origin numbers in place of
the values. So any reshaping, and any length that depends on the data, is followed exactly.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit, roles

SUFFIX = "/ptqflow.origins"
# The first opset with Expand, which the trace needs.
EXPAND_OPSET = 8
# This bounds the number of parts to score. A tensor that is joined from more counts as one origin.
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
    """Return a copy with an extra output NAME + SUFFIX for each joined output.

    Also return, by output, the names of the origins that the extra output's numbers stand for.
    """
    model = original.clone()
    common.InlinePass()(model)
    if model.opset_imports.get("", 0) < EXPAND_OPSET:
        return model, {}
    tracer, names = _Tracer(model), {}
    for node in _output_tails(model.graph):
        tracer.follow(node)
    for output in dict.fromkeys(model.graph.outputs):
        trace = tracer.traces.get(output)
        if trace and (output.dtype is None or output.dtype.is_floating_point()):
            name = edit.name(output)
            port = tracer.editor.apply(
                None, "Cast", [trace.tensor], name + SUFFIX, to=ir.DataType.UINT16
            )
            port.type = ir.TensorType(ir.DataType.UINT16)
            model.graph.outputs.append(port)
            names[name] = trace.names
    return model, names


class _Tracer:
    def __init__(self, model: ir.Model) -> None:
        self.editor = edit.Editor(model)
        # Only the values that have several origins get a trace.
        self.traces: dict[ir.Value, _Trace] = {}

    def follow(self, node: ir.Node) -> None:
        carried = _carried_inputs(node)
        if len(carried) > 1 or any(node.inputs[index] in self.traces for index in carried):
            self._carry(node, carried)

    def _carry(self, node: ir.Node, carried: list[int]) -> None:
        inputs, names = list(node.inputs), list[str]()
        for index in carried:
            source, first = edit.operand(node, index), self._number(len(names))
            if trace := self.traces.get(source):
                inputs[index] = self._op("Add", trace.tensor, first)
            else:
                inputs[index] = self._expand_like(first, source)
            names += trace.names if trace else [edit.name(source)]
        if len(names) > MAX_ORIGINS:
            return
        if edit.kind(node) in ELEMENTWISE:
            results = [self._expand_like(inputs[carried[0]], node.outputs[0])]
        else:
            copy = self.editor.insert(None, node.op_type, inputs, "origins", len(node.outputs))
            copy.attributes.update(node.attributes)
            results = list(copy.outputs)
        for value, tensor in zip(node.outputs, results, strict=True):
            self.traces[value] = _Trace(names, tensor)

    def _expand_like(self, numbers: ir.Value | None, like: ir.Value) -> ir.Value:
        return self._op("Expand", numbers, self._op("Shape", like))

    def _number(self, number: int) -> ir.Value:
        tensor = ir.tensor(np.asarray(number, np.float32))
        return self.editor.apply(None, "Constant", [], "origins", value=tensor)

    def _op(self, kind: str, *inputs: ir.Value | None) -> ir.Value:
        return self.editor.apply(None, kind, inputs, "origins")


def _carried_inputs(node: ir.Node) -> list[int]:
    """Return the positions of the inputs whose elements reach the node's output unmixed."""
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


def _output_tails(graph: ir.Graph) -> list[ir.Node]:
    """Return, in execution order, the nodes whose results are carried to an output."""
    reaching, nodes = set(graph.outputs), []
    for node in reversed(graph):
        if not reaching.isdisjoint(node.outputs):
            nodes.append(node)
            reaching.update(edit.operand(node, index) for index in _carried_inputs(node))
    return nodes[::-1]
