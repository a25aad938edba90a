"""Settings and summaries refer to the nodes in bodies by name too."""

from collections import Counter

import onnx_ir as ir

from ptqflow.graph import edit

# In a node's metadata: the operator that it was exported as, if it was respelled.
FORMER_OPERATOR = "ptqflow.operator"


def name_inner_nodes(model: ir.Model) -> None:
    editor, seen = edit.Editor(model), set(map(edit.name, model.graph))
    for node in model.graph.all_nodes():
        if node.graph is not model.graph and (not node.name or node.name in seen):
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(edit.name(node))


def inherit(node: ir.Node, former: ir.Node) -> None:
    node.metadata_props.update(former.metadata_props)
    node.name, node.metadata_props[FORMER_OPERATOR] = former.name, former.op_type


# In a node's metadata: its name as exported, if other nodes had that name too.
EXPORTED_NAME = "ptqflow.name"


def note_repeated_node_names(model: ir.Model) -> None:
    """They are made unique later. A setting with the exported name must still find them all."""
    counts = Counter(node.name for node in model.graph.all_nodes())
    for node in model.graph.all_nodes():
        if node.name and counts[node.name] > 1:
            node.metadata_props[EXPORTED_NAME] = node.name
