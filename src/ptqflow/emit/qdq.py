"""Write a plan as QuantizeLinear and DequantizeLinear nodes."""

import onnx_ir as ir

from ptqflow.emit.activations import quantize_activations
from ptqflow.emit.layers import LayerWriter
from ptqflow.graph.layer import layers_of
from ptqflow.planning.plan import Plan


def emit(model: ir.Model, plan: Plan) -> ir.Model:
    quantized = model.clone()
    layers = layers_of(quantized.graph)
    quantize_activations(quantized, plan)
    writer = LayerWriter(quantized, plan)
    for layer in layers:
        if layer.name in plan.layers:
            writer.write(layer, plan.layers[layer.name])
    quantized.metadata_props["ptqflow.target"] = plan.target
    return quantized
