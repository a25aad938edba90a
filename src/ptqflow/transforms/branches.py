"""Replace an If whose condition is constant, as after pinning an input, by its taken branch."""

import onnx_ir as ir

from ptqflow.graph import edit


def inline_constant_branches(model: ir.Model) -> int:
    """Return the number of Ifs that were replaced."""
    count = 0
    for node in model.graph:
        if edit.kind(node) == "If" and (condition := edit.scalar(node.inputs[0])) is not None:
            _inline(model, node, node.attributes["then_branch" if condition else "else_branch"])
            count += 1
    return count


def _inline(model: ir.Model, node: ir.Node, attribute: ir.Attr) -> None:
    branch, branches = attribute.as_graph(), list(edit.subgraphs(node))
    node.attributes.clear()
    editor, branch_nodes, results = edit.Editor(model), list(branch), list(branch.outputs)
    branch.outputs.clear()
    for value in list(branch.initializers.values()):
        del branch.initializers[edit.name(value)]
        value.name = editor.fresh(edit.name(value))
        model.graph.register_initializer(value)
    branch.remove(branch_nodes)
    for inner in branch_nodes:
        inner.name = editor.fresh(inner.name or inner.op_type)
        for value in (value for value in inner.outputs if value.name):
            value.name = editor.fresh(edit.name(value))
    model.graph.insert_before(node, branch_nodes)
    # Disconnect the other branch, so that it no longer counts as a consumer of outer tensors.
    for graph in branches:
        for unused in list(graph.all_nodes()):
            unused.resize_inputs(0)
    for old, new in zip(node.outputs, results, strict=True):
        editor.substitute(old, editor.apply(node, "Identity", [new], f"{old.name}_taken"))
    editor.remove(node)
