"""Store duplicate constants once, even if a copy is transposed or lies in another subgraph."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.qdq import is_dequantized

# Merging smaller constants would save next to nothing.
MIN_BYTES = 1024


def store_once(model: ir.Model) -> None:
    """Merge duplicates in place. Runtimes fold the added Transposes at load time."""
    editor, kept = edit.Editor(model), defaultdict[object, list[ir.Value]](list)
    for graph in list(model.graphs()):
        for value in list(graph.initializers.values()):
            tensor = value.const_value
            if tensor is None or tensor.dtype == ir.DataType.STRING or value.is_graph_output():
                continue
            if tensor.nbytes < MIN_BYTES or value.is_graph_input():
                continue
            candidates = kept[_bucket_key(tensor.numpy())]
            if not any(_merge(editor, graph, value, other) for other in candidates):
                candidates.append(value)


def _bucket_key(array: np.ndarray) -> object:
    """Return a cheap key that is the same for equal arrays, and for a matrix and its transpose."""
    diagonal = (array.diagonal(0, -2, -1) if array.ndim > 1 else array).reshape(-1)
    return array.dtype, tuple(sorted(array.shape)), diagonal[:64].tobytes()


def _must_stay(value: ir.Value, main: ir.Graph) -> bool:
    """Tell whether a subgraph dequantizes this constant for a float or 16-bit product.

    ONNX Runtime turns that into MatMulNBits, and fails to load if the constant is in another graph.
    """
    dequantizers = (node for node in value.consumers() if node.op_type == "DequantizeLinear")
    readers = (reader for node in dequantizers for reader in node.outputs[0].consumers())
    inputs = (edit.operand(node) for node in readers if node.op_type in ("MatMul", "Gemm"))
    return value.graph is not main and any(map(_is_wide, inputs))


def _is_wide(activation: ir.Value) -> bool:
    if not is_dequantized(activation):
        return True
    zero_point = edit.constant(edit.optional(edit.producer(activation), 2))
    return zero_point is not None and zero_point.itemsize > 1


def _merge(editor: edit.Editor, graph: ir.Graph, value: ir.Value, kept: ir.Value) -> bool:
    """Replace `value` by `kept` or by its transpose, if either is equal. Return True on success."""
    if kept.graph is not graph and any(_must_stay(v, editor.graph) for v in (value, kept)):
        return False
    array, other = np.asarray(edit.constant(value)), np.asarray(edit.constant(kept))
    is_transposed = not np.array_equal(array, other)
    if is_transposed and not (array.ndim > 1 and np.array_equal(array, other.mT)):
        return False
    # Only a constant of the main graph is visible from every subgraph.
    if kept.graph is not graph and kept.graph is not editor.graph:
        assert isinstance(kept.graph, ir.Graph)
        del kept.graph.initializers[edit.name(kept)]
        editor.graph.register_initializer(kept)
    del graph.initializers[edit.name(value)]
    if is_transposed:
        label = editor.fresh(f"{value.name}/Transpose")
        order = {"perm": [*range(array.ndim - 2), array.ndim - 1, array.ndim - 2]}
        source, kept = kept, ir.val(edit.name(value))
        transpose = ir.node("Transpose", [source], order, outputs=[kept], name=label)
        graph.insert_before(graph[0], transpose)
    value.replace_all_uses_with(kept)
    return True
