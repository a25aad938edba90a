"""Store equal constants once, also where one is the other transposed, or lies in another graph."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit

MIN_BYTES = 1024


def store_once(model: ir.Model) -> None:
    """A runtime folds the Transposes as it loads them."""
    editor, kept = edit.Editor(model), defaultdict[object, list[ir.Value]](list)
    for graph in list(model.graphs()):
        for value in list(graph.initializers.values()):
            tensor = value.const_value
            if tensor is None or tensor.dtype == ir.DataType.STRING or value.is_graph_output():
                continue
            if tensor.nbytes < MIN_BYTES or value.is_graph_input():
                continue
            alike = kept[_outline(tensor.numpy())]
            if not any(_merge(editor, graph, value, other) for other in alike):
                alike.append(value)


def _outline(array: np.ndarray) -> object:
    """The same for equal arrays, and for matrices and their transposes."""
    some = (array.diagonal(0, -2, -1) if array.ndim > 1 else array).reshape(-1)
    return array.dtype, tuple(sorted(array.shape)), some[:64].tobytes()


def _merge(editor: edit.Editor, graph: ir.Graph, value: ir.Value, kept: ir.Value) -> bool:
    own, other = np.asarray(edit.constant(value)), np.asarray(edit.constant(kept))
    is_turned = not np.array_equal(own, other)
    if is_turned and not (own.ndim > 1 and np.array_equal(own, other.mT)):
        return False
    if kept.graph is not graph and kept.graph is not editor.graph:
        assert isinstance(kept.graph, ir.Graph)
        del kept.graph.initializers[edit.name(kept)]
        editor.graph.register_initializer(kept)
    del graph.initializers[edit.name(value)]
    if is_turned:
        label = editor.fresh(f"{value.name}/Transpose")
        order = {"perm": [*range(own.ndim - 2), own.ndim - 1, own.ndim - 2]}
        turn = ir.node("Transpose", [kept], order, outputs=[ir.val(edit.name(value))], name=label)
        graph.insert_before(graph[0], turn)
        kept = turn.outputs[0]
    value.replace_all_uses_with(kept)
    return True
