"""Compute once whatever does not depend on the inputs, so that weights are plain initializers."""

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.extract import extract_nodes
from ptqflow.runtime.session import Session

RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")
# These operators can turn a few numbers into a large tensor. Folding them beyond the limit,
# 256 KiB of float32, would make the model file much larger.
INFLATING = frozenset({"ConstantOfShape", "Expand", "Tile", "Range"})
MAX_INFLATED_ELEMENTS = 65_536


def fold_constants(model: ir.Model) -> None:
    constant_nodes: dict[ir.Node, None] = {}  # An ordered set.
    for node in model.graph:
        has_constant_inputs = all(v.producer() in constant_nodes for v in edit.activations(node))
        if has_constant_inputs and _is_foldable(node):
            constant_nodes[node] = None
    results = [
        value
        for node in constant_nodes
        for value in node.outputs
        if not value.is_graph_output() and any(n not in constant_nodes for n in value.consumers())
    ]
    if not results:
        return
    arrays = Session(extract_nodes(model, list(constant_nodes), [], results), optimize=False).run(
        {}
    )
    editor = edit.Editor(model)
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
