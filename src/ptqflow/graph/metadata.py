"""What exporters note beside the graph."""

import re
from collections import Counter

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED
from ptqflow.utils.paths import without_paths

TRACE_KEY = ".stack_trace"
# A frame as Python prints it, and as TorchScript does: `net.py(12): forward`, `<stdin>:12:0`.
FRAME = re.compile(r'File "[^"\n]+", line \d+|(\.py|>)(\(\d+\): |:\d+:\d+)')


def strip_stack_traces(model: ir.Model) -> ir.Model:
    """In place. They hold the paths and source lines of whoever exported the model.

    The model's own doc_string and metadata are the user's. They lose only the folders of absolute
    paths, such as the training data's in Ultralytics' description.
    """
    graphs = list(model.graphs())
    for function in model.functions.values():
        graphs += [function.graph, *function.subgraphs()]
    for graph in graphs:
        graph.name = graph.name and without_paths(graph.name)
        _strip(graph)
        for node in graph:
            _strip(node)
        results = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            _strip(value)
    model.doc_string = model.doc_string and without_paths(model.doc_string)
    for metadata in (model.metadata_props, model.graph.metadata_props):
        for key, text in list(metadata.items()):
            if not key.startswith("ptqflow."):
                metadata[key] = without_paths(text)
    return model


def _strip(item: ir.Graph | ir.Node | ir.Value) -> None:
    if text := item.doc_string:
        item.doc_string = None if FRAME.search(text) else without_paths(text)
    for key, text in list(item.metadata_props.items()):
        if key.endswith(TRACE_KEY) or FRAME.search(text):
            del item.metadata_props[key]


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
