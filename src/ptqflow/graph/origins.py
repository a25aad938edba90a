"""Trace each element of a joined output to the tensor that it came from.

A copy of the nodes that join and carry the values runs on numbers that stand for their origins. So
any reshaping, and any length that the data decides, is followed exactly.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit, joins

SUFFIX = "/ptqflow.origins"
EXPAND_OPSET = 8
# A tensor that is joined from more counts as one origin.
MAX_ORIGINS = 1024


class _Trace(NamedTuple):
    names: list[str]
    # Indices into `names`, in the shape of the traced value.
    tensor: ir.Value


def with_origins(original: ir.Model) -> tuple[ir.Model, dict[str, list[str]]]:
    """A copy with a further output NAME + SUFFIX for each joined one, and their origins' names."""
    model = original.clone()
    common.InlinePass()(model)
    if model.opset_imports.get("", 0) < EXPAND_OPSET:
        return model, {}
    tracer, names = _Tracer(model), {}
    for node in joins.output_tails(model.graph):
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
        # Only of values that have several origins.
        self.traces: dict[ir.Value, _Trace] = {}

    def follow(self, node: ir.Node) -> None:
        carried = joins.carried_inputs(node)
        if len(carried) > 1 or any(node.inputs[index] in self.traces for index in carried):
            self._carry(node, carried)

    def _carry(self, node: ir.Node, carried: list[int]) -> None:
        inputs, names = list(node.inputs), list[str]()
        for index in carried:
            source, first = edit.operand(node, index), self._number(len(names))
            if trace := self.traces.get(source):
                inputs[index] = self._op("Add", trace.tensor, first)
            else:
                inputs[index] = self._spread(first, source)
            names += trace.names if trace else [edit.name(source)]
        if len(names) > MAX_ORIGINS:
            return
        if edit.kind(node) in joins.IN_PLACE:
            results = [self._spread(inputs[carried[0]], node.outputs[0])]
        else:
            twin = self.editor.insert(None, node.op_type, inputs, "origins", len(node.outputs))
            twin.attributes.update(node.attributes)
            results = list(twin.outputs)
        for value, tensor in zip(node.outputs, results, strict=True):
            self.traces[value] = _Trace(names, tensor)

    def _spread(self, numbers: ir.Value | None, like: ir.Value) -> ir.Value:
        return self._op("Expand", numbers, self._op("Shape", like))

    def _number(self, number: int) -> ir.Value:
        tensor = ir.tensor(np.asarray(number, np.float32))
        return self.editor.apply(None, "Constant", [], "origins", value=tensor)

    def _op(self, kind: str, *inputs: ir.Value | None) -> ir.Value:
        return self.editor.apply(None, kind, inputs, "origins")
