"""Make sparse constants dense, as ONNX Runtime does on loading. onnx-ir has no sparse tensors."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

# The size limit of a protobuf message.
MAX_BYTES = 2**31


def densify(model: onnx.ModelProto) -> None:
    """Change the model in place. Raise ValueError for a tensor that cannot be made dense."""
    graphs: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for graph in graphs:
        if isinstance(graph, onnx.GraphProto):
            _densify_initializers(graph)
        for node in graph.node:
            for entry in node.attribute:
                graphs += [entry.g] if entry.HasField("g") else entry.graphs
                if node.op_type == "Constant" and entry.name == "sparse_value":
                    entry.CopyFrom(onnx.helper.make_attribute("value", _dense(entry.sparse_tensor)))


def _densify_initializers(graph: onnx.GraphProto) -> None:
    dense = {sparse.values.name: _dense(sparse) for sparse in graph.sparse_initializer}
    graph.initializer.extend(dense.values())
    graph.ClearField("sparse_initializer")
    for value in (*graph.input, *graph.value_info):
        if (tensor := dense.get(value.name)) is not None:
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    if sparse.values.external_data or sparse.indices.external_data:
        raise ValueError(f"the sparse tensor {name} keeps its data in another file")
    values = numpy_helper.to_array(sparse.values)
    if math.prod(shape) * values.itemsize >= MAX_BYTES:
        raise ValueError(f"the sparse tensor {name} would take over 2 GiB")
    array = np.zeros(shape, values.dtype)
    if values.size:
        # ONNX allows either a flat index or a row of coordinates for each value.
        indices = numpy_helper.to_array(sparse.indices)
        layout = (array.size,) if indices.ndim == 1 else shape
        array.put(np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), layout), values)
    return numpy_helper.from_array(array, name)
