"""What counts as a layer or a gate in version 1 of the rewrites. It never changes.

Stored plans need those rewrites to pass over whatever `Layer.of` and `patterns` learn to recognize.
"""

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.layer import Layer

SHAPE_OPERATORS = ("Shape", "Size")


def layer_of(node: ir.Node | None) -> Layer | None:
    if node is None or edit.kind(node) not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    return Layer.of_product(node)


def required_layer(node: ir.Node) -> Layer:
    layer = layer_of(node)
    assert layer is not None
    return layer


def layer_upstream(value: ir.Value) -> Layer | None:
    """The layer whose output, bias included, this is."""
    node = value.producer()
    sources = edit.activations(node) if node and edit.kind(node) == "Add" else [value]
    layers = (layer_of(source.producer()) for source in sources)
    return next((layer for layer in layers if layer and layer.output is value), None)


def gate_upstream(value: ir.Value) -> ir.Node | None:
    """The gate, if this value is x * gate(x) and nothing else reads x."""
    product = value.producer()
    for x in edit.activations(product) if product and edit.kind(product) == "Mul" else ():
        others = [
            n for n in x.consumers() if n is not product and edit.kind(n) not in SHAPE_OPERATORS
        ]
        gated = len(others) == 1 and edit.kind(others[0]) in ("Sigmoid", "HardSigmoid")
        if (
            gated
            and not x.is_graph_output()
            and edit.only_consumer(others[0].outputs[0]) is product
        ):
            return others[0]
    return None
