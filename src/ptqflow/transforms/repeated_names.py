"""ONNX lets sibling subgraphs use the same names, as the branches of a merged decoder do."""

from collections import Counter

import onnx_ir as ir

# In a node's metadata: its name as exported, if other nodes had that name too.
EXPORTED_NAME = "ptqflow.name"


def note_repeated_node_names(model: ir.Model) -> None:
    """They are made unique later. A setting with the exported name must still find them all."""
    counts = Counter(node.name for node in model.graph.all_nodes())
    for node in model.graph.all_nodes():
        if node.name and counts[node.name] > 1:
            node.metadata_props[EXPORTED_NAME] = node.name
