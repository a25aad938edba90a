"""Lift a subgraph of If, Loop or Scan out as a model, and splice the quantized model back in."""

from typing import NamedTuple

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.constants import reads_float_weights
from ptqflow.graph.extract import copy_as_model
from ptqflow.utils.errors import InputError

CONTROL_FLOW = ("If", "Loop", "Scan")


class Subgraph(NamedTuple):
    node: ir.Node
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.node.name}/{self.attribute}"

    @property
    def graph(self) -> ir.Graph:
        return self.node.attributes[self.attribute].as_graph()

    @property
    def captured(self) -> list[ir.Value]:
        """The activations that the subgraph reads from the enclosing graphs."""
        return [value for value in edit.outer_values(self.graph) if value.const_value is None]

    def lifted(self, model: ir.Model) -> ir.Model:
        """Return the subgraph as a model, with the captured values as additional inputs."""
        graph, inputs = self.graph, [*self.graph.inputs, *self.captured]
        outer = (value for value in edit.outer_values(graph) if value.const_value is not None)
        weights = [*graph.initializers.values(), *outer]
        view = ir.GraphView(inputs, graph.outputs, nodes=graph, initializers=weights)
        return copy_as_model(view, model, graph.name or "body")

    def clear(self) -> None:
        """Remove the subgraph from its node, and disconnect it from the outer values."""
        for node in list(self.graph.all_nodes()):
            node.resize_inputs(0)
        del self.node.attributes[self.attribute]


def subgraphs_of(graph: ir.Graph) -> list[Subgraph]:
    """Return the graph's direct subgraphs that have float weights."""
    subgraphs = (
        Subgraph(node, key)
        for node in graph
        if edit.kind(node) in CONTROL_FLOW
        for key, entry in sorted(node.attributes.items())
        if entry.type == ir.AttributeType.GRAPH
    )
    return [subgraph for subgraph in subgraphs if _has_weights(subgraph.graph)]


def _has_weights(graph: ir.Graph) -> bool:
    return any(map(reads_float_weights, graph.all_nodes()))


def refuse_hidden_weights(graph: ir.Graph) -> None:
    """Refuse layers inside an operator such as BeamSearch, where calibration cannot see them."""
    for node in graph.all_nodes():
        if edit.kind(node) not in CONTROL_FLOW and any(map(_has_weights, edit.subgraphs(node))):
            raise InputError(
                f"The model has its layers inside a {node.op_type} operator, and only the "
                "subgraphs of If, Loop and Scan can be calibrated and checked.\n"
                "Quantize the inner model, such as the decoder, from a file of its own. Then wrap "
                f"the result in the {node.op_type}."
            )


def splice(model: ir.Model, subgraph: Subgraph, lifted: ir.Model) -> None:
    """Replace a subgraph by its lifted model. This takes `lifted` apart, so do not use it again."""
    former, graph = subgraph.graph, lifted.graph
    outer, constants = edit.values_of(model.graph), edit.outer_values(former)
    formal_inputs = list(graph.inputs)[: len(former.inputs)]
    for value in list(graph.inputs)[len(formal_inputs) :]:
        value.replace_all_uses_with(outer[edit.name(value)])
        graph.inputs.remove(value)
    ports = zip((*formal_inputs, *graph.outputs), (*former.inputs, *former.outputs), strict=True)
    for new, old in ports:
        new.type, new.shape = old.type, old.shape
    subgraph.clear()
    editor = edit.Editor(model)
    for value in constants:
        editor.drop_if_unused(value)
    for inner in (graph, *graph.subgraphs()):
        for item in (*inner.initializers.values(), *edit.values_of(inner).values(), *inner):
            item.name = editor.fresh(edit.name(item))
    subgraph.node.attributes.add(ir.AttrGraph(subgraph.attribute, graph))
    for domain, version in lifted.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    model.ir_version = max(model.ir_version, lifted.ir_version)
