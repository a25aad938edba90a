"""What exporters note beside the graph."""

import re

import onnx_ir as ir

from ptqflow.base.paths import without_paths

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
        _strip(graph)
        for node in graph:
            _strip(node)
        results = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            _strip(value)
    for described in (model, model.graph):
        described.doc_string = described.doc_string and without_paths(described.doc_string)
        for key, text in list(described.metadata_props.items()):
            if not key.startswith("ptqflow."):
                described.metadata_props[key] = without_paths(text)
    return model


def _strip(item: ir.Graph | ir.Node | ir.Value) -> None:
    if FRAME.search(item.doc_string or ""):
        item.doc_string = None
    for key, text in list(item.metadata_props.items()):
        if key.endswith(TRACE_KEY) or FRAME.search(text):
            del item.metadata_props[key]
