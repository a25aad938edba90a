"""Write a plan into a copy of its model. Every format starts as Q/DQ nodes."""

import onnx_ir as ir

from ptqflow.emit.activations import quantize_activations, skipped_in, write_skipped
from ptqflow.emit.dynamic import write_dynamic_lstms
from ptqflow.emit.half import narrow_floats
from ptqflow.emit.layers import LayerWriter
from ptqflow.emit.opset import readable_by_target, working_copy
from ptqflow.emit.qoperator import lower
from ptqflow.graph.layer import layers_of
from ptqflow.graph.shapes import forget_inner_types
from ptqflow.planning.plan import Plan
from ptqflow.targets import TARGETS


def emit(model: ir.Model, plan: Plan) -> ir.Model:
    quantized = working_copy(model, plan)
    layers, skipped = layers_of(quantized.graph), skipped_in(quantized.graph, plan)
    quantize_activations(quantized, plan)
    writer = LayerWriter(quantized, plan)
    for layer in layers:
        if layer.name in plan.layers:
            writer.write(layer, plan.layers[layer.name])
    write_dynamic_lstms(quantized, plan)
    narrow_floats(quantized, plan)
    write_skipped(quantized, skipped, plan)
    if plan.format == "qoperator":
        lower(quantized, plan)
    else:
        TARGETS[plan.target].finish(quantized, layers, plan)
    quantized = readable_by_target(quantized, plan)
    forget_inner_types(quantized)
    quantized.metadata_props["ptqflow.target"] = plan.target
    return quantized
