"""Compute a float16 model in float32, which the integer kernels take and give."""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen_float16(model: ir.Model) -> None:
    """Inputs and outputs keep their types, through a Cast each."""
    main, editor = model.graph, edit.Editor(model)
    inputs = [value for value in main.inputs if value.dtype == HALF]
    outputs = [value for value in main.outputs if value.dtype == HALF and value.producer()]
    for graph in model.graphs():
        for value in (*graph.initializers.values(), *edit.values_of(graph).values()):
            if value.const_value is not None and value.const_value.dtype == HALF:
                value.const_value = _widened(value.const_value)
            if value.dtype == HALF and value not in inputs:
                value.type = ir.TensorType(SINGLE)
        for node in graph:
            for key, entry in list(node.attributes.items()):
                if key in ("to", "dtype") and entry.value == HALF:
                    node.attributes[key] = ir.AttrInt64(key, SINGLE)
                elif entry.type == ir.AttributeType.TENSOR and entry.value.dtype == HALF:
                    node.attributes[key] = ir.AttrTensor(key, _widened(entry.value))
    for value in inputs:
        consumers = list(value.uses())
        wide = editor.append_to(value, "Cast", [], f"{value.name}_float32", to=SINGLE)
        for use in consumers:
            use.node.replace_input_with(use.idx, wide)
    for value in outputs:
        narrow = editor.append_to(value, "Cast", [], f"{value.name}_float16", to=HALF)
        editor.substitute(value, narrow, except_in=value.consumers())
        narrow.type = ir.TensorType(HALF)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
