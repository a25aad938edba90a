"""Compute once whatever does not depend on the inputs, so that weights are plain initializers."""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.extract import extract_nodes
from ptqflow.runtime.session import Session

RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")
# These operators can turn a few numbers into a large tensor. A result over the limit (256 KiB of
# float32) is not folded, since storing it would make the model file much larger.
INFLATING = frozenset({"ConstantOfShape", "Expand", "Tile", "Range"})
MAX_INFLATED_ELEMENTS = 65_536


def fold_constants(model: ir.Model) -> None:
    constant_nodes: dict[ir.Node, None] = {}  # An ordered set.
    for node in model.graph:
        has_constant_inputs = all(v.producer() in constant_nodes for v in edit.activations(node))
        if has_constant_inputs and _is_foldable(node):
            constant_nodes[node] = None
    inner = (v for node in constant_nodes for v in node.outputs if not v.is_graph_output())
    results = [value for value in inner if any(n not in constant_nodes for n in value.consumers())]
    if not results:
        return
    constant_part = extract_nodes(model, list(constant_nodes), [], results)
    editor, arrays = edit.Editor(model), Session(constant_part, optimize=False).run({})
    for value in results:
        array = arrays.pop(edit.name(value))
        if not isinstance(array, np.ndarray) or array.dtype == object:
            continue
        if edit.kind(value.producer()) not in INFLATING or array.size <= MAX_INFLATED_ELEMENTS:
            editor.substitute(value, editor.constant(f"{value.name}_folded", array))
    for node in reversed(constant_nodes):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            editor.remove(node)


def _is_foldable(node: ir.Node) -> bool:
    standard = edit.kind(node) == node.op_type and not any(edit.subgraphs(node))
    return standard and not node.op_type.startswith(RANDOM_PREFIXES)


def inline_constant_branches(model: ir.Model) -> int:
    """Replace each If that has a constant condition with the branch it takes. Return how many."""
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
