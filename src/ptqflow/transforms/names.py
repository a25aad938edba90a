"""Give every node a unique name, since plans, settings and summaries refer to nodes by name."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit

# Keys of a node's metadata. They let a setting select the node by its exported operator or name,
# after a pass has changed that.
FORMER_OPERATOR = "ptqflow.operator"
EXPORTED_NAME = "ptqflow.name"


def name_nodes(model: ir.Model) -> None:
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
    """Remember the names that several nodes share, as in the two branches of a merged decoder."""
    counts = Counter(node.name for node in model.graph.all_nodes())
    for node in model.graph.all_nodes():
        if node.name and counts[node.name] > 1:
            node.metadata_props[EXPORTED_NAME] = node.name


def inherit_name(node: ir.Node, replaced: ir.Node) -> None:
    """Give a new node the name and metadata of the node that it replaces."""
    node.metadata_props.update(replaced.metadata_props)
    node.name, node.metadata_props[FORMER_OPERATOR] = replaced.name, replaced.op_type
