"""Copy some nodes of a model into a small model that can run alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.graph import edit


def extract_nodes(
    model: ir.Model, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]
) -> ir.Model:
    """Return a model of these nodes. Their weights are shared with `model`, not copied."""
    needed = dict.fromkeys(value for node in nodes for value in edit.reads(node))
    weights = [value for value in needed if value.is_initializer()]
    return copy_as_model(ir.GraphView(inputs, outputs, nodes=nodes, initializers=weights), model)


def copy_as_model(view: ir.GraphView, source: ir.Model, name: str = "part") -> ir.Model:
    view.name, view.opset_imports = name, dict(source.opset_imports)
    return ir.Model(view.clone(), ir_version=source.ir_version)


def single_node_model(model: ir.Model, node: ir.Node, feed: Mapping[str, Any]) -> ir.Model:
    """Return a model of one node, whose inputs have the types of `feed` and any shape."""
    inputs = [value for value in edit.reads(node) if value.name in feed]
    part = extract_nodes(model, [node], inputs, [value for value in node.outputs if value.name])
    for port in (*part.graph.inputs, *part.graph.outputs):
        port.shape = None
        if isinstance(array := feed.get(edit.name(port)), np.ndarray):
            port.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
    return part
