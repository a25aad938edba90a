"""Run the planned nodes in float16 or bfloat16, with a Cast wherever the type changes."""

import numpy as np
import onnx_ir as ir

from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import HALF, Plan
from ptqflow.graph import edit
from ptqflow.graph.roles import retypable


def write_half_floats(model: ir.Model, plan: Plan) -> None:
    """The model's inputs and outputs keep their types, so callers still pass float32."""
    editor = edit.Editor(model)
    # The half-precision copy of each float32 tensor, so that no tensor is cast twice.
    halves: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def as_half(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value, dtype) not in halves:
            name = f"{value.name}_{dtype.name.lower()}"
            if (array := edit.constant(value)) is not None:
                halves[value, dtype] = editor.constant(name, np.asarray(array, dtype.numpy()))
            else:
                halves[value, dtype] = editor.append_to(value, "Cast", [], name, to=dtype)
                halves[value, dtype].type = ir.TensorType(dtype)
        return halves[value, dtype]

    # Each converted node's outputs are cast back to float32. A consumer that is converted too reads
    # the tensor before that Cast, so some Casts end up unused and are removed below.
    casts_back = []
    for node in list(model.graph):
        precision = "float16" if node.name in plan.half_layers else plan.precision(node)
        if precision not in HALF:
            continue
        dtype, ports = DTYPES[precision].onnx, retypable(node, model.opset_imports[""], precision)
        if ports is None:  # An older plan may ask for a type that ONNX Runtime cannot load.
            continue
        input_indices, outputs = ports
        for index in input_indices:
            editor.set_input(node, index, as_half(edit.operand(node, index), dtype))
        for value in outputs:
            cast = editor.append_to(value, "Cast", [], f"{value.name}_float", to=ir.DataType.FLOAT)
            editor.substitute(value, cast, except_in=[edit.producer(cast)])
            value.type, halves[cast, dtype] = ir.TensorType(dtype), value
            casts_back.append(cast)
    for cast in casts_back:
        if not cast.uses() and not cast.is_graph_output():
            editor.remove(edit.producer(cast))
