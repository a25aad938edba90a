"""The PyTorch modules that nodes came from, where the exporter noted them."""

import re
from collections import Counter

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED

SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def module_paths(node: ir.Node) -> list[str]:
    """From the outermost to the node's own. The last scope is the operation, and no module."""
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get(SCOPES_KEY, ""))
    return list(filter(None, scopes[:-1]))


def titles(graph: ir.Graph) -> dict[str, str]:
    """By node name: its module's path, with the name if that does not single it out."""
    nodes = {node: paths[-1] for node in graph.all_nodes() if (paths := module_paths(node))}
    layers = Counter(path for node, path in nodes.items() if edit.kind(node) in WEIGHTED)
    return {
        edit.name(node): path
        if edit.kind(node) in WEIGHTED and layers[path] == 1
        else f"{path} ({node.name})"
        for node, path in nodes.items()
    }
