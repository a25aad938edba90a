"""Let planned nodes compute in float16 or bfloat16, with a Cast wherever the type changes."""

import numpy as np
import onnx_ir as ir

from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import HALF, Plan
from ptqflow.graph import edit
from ptqflow.graph.schemas import retypable


def write_half_floats(model: ir.Model, plan: Plan) -> None:
    """The model's inputs and outputs keep their types."""
    nodes = [node for node in model.graph if plan.precision(node) in HALF]
    if not nodes:
        return
    editor = edit.Editor(model)
    twins: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    widening = []

    def twin(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value, dtype) not in twins:
            name = f"{value.name}_{dtype.name.lower()}"
            if (array := edit.constant(value)) is not None:
                twins[value, dtype] = editor.constant(name, np.asarray(array, dtype.numpy()))
            else:
                twins[value, dtype] = editor.append_to(value, "Cast", [], name, to=dtype)
                twins[value, dtype].type = ir.TensorType(dtype)
        return twins[value, dtype]

    for node in nodes:
        dtype = DTYPES[plan.precision(node)].onnx
        found = retypable(node, model.opset_imports[""], plan.precision(node))
        if found is None:  # An older plan may ask for what ONNX Runtime cannot load.
            continue
        for index in found[0]:
            editor.set_input(node, index, twin(edit.operand(node, index), dtype))
        for value in found[1]:
            wide = editor.append_to(value, "Cast", [], f"{value.name}_float", to=ir.DataType.FLOAT)
            editor.substitute(value, wide, except_in=[edit.producer(wide)])
            value.type, twins[wide, dtype] = ir.TensorType(dtype), value
            widening.append(wide)
    for wide in widening:
        if not wide.uses() and not wide.is_graph_output():
            editor.remove(edit.producer(wide))
