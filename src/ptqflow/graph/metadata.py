"""What exporters store beside the graph: stack traces, and the PyTorch module of each node."""

import re
from collections import Counter

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED
from ptqflow.graph.storage import all_graphs
from ptqflow.utils.paths import without_paths

SCOPES_KEY = "pkg.torch.onnx.name_scopes"
TRACE_KEY = ".stack_trace"
# A stack frame as Python prints it, or as TorchScript does: `net.py(12): forward`, `<stdin>:12:0`.
FRAME = re.compile(r'File "[^"\n]+", line \d+|(\.py|>)(\(\d+\): |:\d+:\d+)')


def strip_stack_traces(model: ir.Model) -> ir.Model:
    """Remove stack traces in place, since they reveal the exporter's paths and source code.

    The model's doc_string and metadata are kept, but absolute paths in them lose their folders.
    Ultralytics, for example, writes the path of the training data there.
    """
    for graph in all_graphs(model):
        graph.name = graph.name and without_paths(graph.name)
        results = (value for node in graph for value in node.outputs)
        for item in (graph, *graph, *graph.inputs, *graph.initializers.values(), *results):
            _strip(item)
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


def module_paths(node: ir.Node) -> list[str]:
    """Return the paths of the PyTorch modules that contain a node, outermost first."""
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get(SCOPES_KEY, ""))
    return list(filter(None, scopes[:-1]))


def titles(graph: ir.Graph) -> dict[str, str]:
    """Map node names to display titles: the module's path, plus the node's name if ambiguous."""
    modules = {node: paths[-1] for node in graph.all_nodes() if (paths := module_paths(node))}
    layer_counts = Counter(path for node, path in modules.items() if edit.kind(node) in WEIGHTED)
    result = {}
    for node, path in modules.items():
        is_only_layer = edit.kind(node) in WEIGHTED and layer_counts[path] == 1
        result[edit.name(node)] = path if is_only_layer else f"{path} ({node.name})"
    return result
