"""Passes that tidy the graph's structure, types and names, and change no number in it."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit

# A lower IR version is raised to this one, which came with opset 13. Before IR version 4, every
# initializer had to be a graph input too.
MIN_IR_VERSION = 7
FLOAT16, FLOAT32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
# These metadata keys hold a node's original operator and name, so that the user's settings still
# select the node after a pass has replaced or renamed it.
FORMER_OPERATOR = "ptqflow.operator"
EXPORTED_NAME = "ptqflow.name"


def inline_functions_and_constants(model: ir.Model) -> None:
    """Inline all functions, sort the nodes, and turn every constant into a plain initializer."""
    common.InlinePass()(model)
    common.RemoveUnusedFunctionsPass()(model)
    common.TopologicalSortPass()(model)
    # An initializer that is also an input may be overridden, so runtimes cannot fold it.
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, MIN_IR_VERSION)
    lift_constants(model)


def lift_constants(model: ir.Model) -> None:
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def drop_no_ops(model: ir.Model) -> None:
    editor = edit.Editor(model)
    for node in model.graph:
        if not _is_no_op(node):
            continue
        source = edit.operand(node)
        # Bypassing a model output renames `source`, so `source` must be an inner tensor.
        renamable = source.producer() is not None and not source.is_graph_output()
        if renamable or not node.outputs[0].is_graph_output():
            editor.bypass(node, source)


def _is_no_op(node: ir.Node) -> bool:
    kind = edit.kind(node)
    if kind == "Dropout":
        inference = edit.optional(node, 2) is None or edit.scalar(node.inputs[2]) == 0
        return inference and len(node.outputs) == 1
    if kind == "Cast":
        return bool(edit.operand(node).dtype == edit.attribute(node, "to"))
    return kind == "Identity"


def infer_types(model: ir.Model) -> None:
    """Infer the inner tensors' types and shapes again, since exporters leave stale ones."""
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    # Some exporters write 0 or -1 for a dynamic size, which inference would take literally.
    declared = [(value, value.shape) for value in (*model.graph.inputs, *model.graph.outputs)]
    for value, shape in declared:
        if shape is not None:
            value.shape = ir.Shape([None if isinstance(n, int) and n <= 0 else n for n in shape])
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for value, shape in declared:
        value.shape = shape


def float16_to_float32(model: ir.Model) -> None:
    """Convert to float32, which integer kernels need. Casts keep the inputs and outputs float16."""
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


def name_nodes(model: ir.Model) -> None:
    """Give every node a unique name, since plans, settings and summaries refer to it by name."""
    common.NameFixPass()(model)
    _make_unique(model, model.graph, set())


def name_subgraph_nodes(model: ir.Model) -> None:
    inner = (node for node in model.graph.all_nodes() if node.graph is not model.graph)
    _make_unique(model, inner, set(map(edit.name, model.graph)))


def _make_unique(model: ir.Model, nodes: Iterable[ir.Node], taken: set[str]) -> None:
    editor = edit.Editor(model)
    for node in nodes:
        if not node.name or node.name in taken:
            node.name = editor.fresh(node.name or node.op_type)
        taken.add(node.name)


def record_repeated_node_names(model: ir.Model) -> None:
    """Record duplicate node names, as in an If's two branches, before they are made unique."""
    counts = Counter(node.name for node in model.graph.all_nodes())
    for node in model.graph.all_nodes():
        if node.name and counts[node.name] > 1:
            node.metadata_props[EXPORTED_NAME] = node.name


def names_of(node: ir.Node) -> list[str]:
    """The node's name, and those of the nodes in the user's file that it stands for."""
    return [edit.name(node), *node.metadata_props.get(EXPORTED_NAME, "").splitlines()]


def inherit_name(node: ir.Node, replaced: ir.Node) -> None:
    node.metadata_props.update(replaced.metadata_props)
    node.name, node.metadata_props[FORMER_OPERATOR] = replaced.name, replaced.op_type
