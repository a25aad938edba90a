"""Passes that tidy the graph and change no number in it."""

from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit

# The IR version of opset 13. Before version 4, each initializer had to be listed as an input.
MIN_IR_VERSION = 7


def inline_functions_and_constants(model: ir.Model) -> None:
    """Leave one sorted graph, without functions, whose constants are all plain initializers."""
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
    """Turn every Constant node into an initializer."""
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def initializers_to_inputs(
    model: ir.Model, values: Iterable[ir.Value]
) -> dict[str, ir.TensorProtocol]:
    """Hide these initializers from a pass by making them inputs. Return their tensors by name."""
    tensors = {}
    for value in list(values):
        tensor = value.const_value
        assert tensor is not None
        tensors[edit.name(value)] = tensor
        del model.graph.initializers[edit.name(value)]
        value.const_value, value.dtype = None, tensor.dtype
        value.shape = ir.Shape(tensor.shape.numpy())
        if not value.is_graph_input():
            model.graph.inputs.append(value)
    return tensors


def drop_unused(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)


def drop_no_ops(model: ir.Model) -> None:
    editor = edit.Editor(model)
    for node in model.graph:
        if not _is_no_op(node):
            continue
        source = edit.operand(node)
        # A model output must keep its name, which only an inner tensor can take over.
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
    # Some exporters write 0 or -1 for a free size, which inference would take literally.
    declared = [(value, value.shape) for value in (*model.graph.inputs, *model.graph.outputs)]
    for value, shape in declared:
        if shape is not None:
            value.shape = ir.Shape([None if isinstance(n, int) and n <= 0 else n for n in shape])
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for value, shape in declared:
        value.shape = shape
