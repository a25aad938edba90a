"""Convert a float16 model to float32, which is the float type of the integer kernels."""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit

FLOAT16, FLOAT32 = ir.DataType.FLOAT16, ir.DataType.FLOAT


def float16_to_float32(model: ir.Model) -> None:
    """The model's inputs and outputs stay float16, with a Cast at each."""
    main, editor = model.graph, edit.Editor(model)
    inputs = [value for value in main.inputs if value.dtype == FLOAT16]
    outputs = [value for value in main.outputs if value.dtype == FLOAT16 and value.producer()]
    for graph in model.graphs():
        for value in (*graph.initializers.values(), *edit.values_of(graph).values()):
            if value.const_value is not None and value.const_value.dtype == FLOAT16:
                value.const_value = _as_float32(value.const_value)
            if value.dtype == FLOAT16 and value not in inputs:
                value.type = ir.TensorType(FLOAT32)
        for node in graph:
            for key, entry in list(node.attributes.items()):
                if key in ("to", "dtype") and entry.value == FLOAT16:
                    node.attributes[key] = ir.AttrInt64(key, FLOAT32)
                elif entry.type == ir.AttributeType.TENSOR and entry.value.dtype == FLOAT16:
                    node.attributes[key] = ir.AttrTensor(key, _as_float32(entry.value))
    for value in inputs:
        consumers = list(value.uses())
        cast = editor.append_to(value, "Cast", [], f"{value.name}_float32", to=FLOAT32)
        for use in consumers:
            use.node.replace_input_with(use.idx, cast)
    for value in outputs:
        cast = editor.append_to(value, "Cast", [], f"{value.name}_float16", to=FLOAT16)
        editor.substitute(value, cast, except_in=value.consumers())
        cast.type = ir.TensorType(FLOAT16)


def _as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
