"""Rewrites that change names and wiring, and no number."""

import onnx_ir as ir

from ptqflow.graph import edit

# From here on an initializer need not be listed as an input.
LOWEST_IR_VERSION = 7


def unlist_initializers(model: ir.Model) -> None:
    """An initializer that is also an input may be overridden, so runtimes cannot fold it."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, LOWEST_IR_VERSION)


def name_nodes(model: ir.Model) -> None:
    """Plans and settings refer to nodes by name, so each needs its own."""
    editor, seen = edit.Editor(model), set()
    for node in model.graph:
        if not node.name or node.name in seen:
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(node.name)


def drop_no_ops(model: ir.Model) -> None:
    editor = edit.Editor(model)
    for node in model.graph:
        if not _is_no_op(node):
            continue
        source = edit.operand(node)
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
