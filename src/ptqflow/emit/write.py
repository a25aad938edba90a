"""Write a plan into a copy of its model. Every format starts as Q/DQ nodes."""

import onnx_ir as ir

from ptqflow.emit.activations import quantize_activations, skipped_in, write_skipped
from ptqflow.emit.constants import write_constants, write_tied_tables
from ptqflow.emit.half import narrow_floats
from ptqflow.emit.layers import LayerWriter
from ptqflow.emit.opset import readable_by_target, working_copy, write_bodies
from ptqflow.emit.qoperator import lower
from ptqflow.graph.layer import layers_of
from ptqflow.graph.shapes import forget_inner_types
from ptqflow.graph.sharing import store_once
from ptqflow.planning.plan import Plan
from ptqflow.targets import TARGETS


def emit(model: ir.Model, plan: Plan) -> ir.Model:
    quantized = working_copy(model, plan)
    write_bodies(quantized, plan)
    layers, skipped = layers_of(quantized.graph), skipped_in(quantized.graph, plan)
    write_tied_tables(quantized, plan)
    has_copies = write_constants(quantized, plan)
    quantize_activations(quantized, plan)
    writer = LayerWriter(quantized, plan)
    for layer in layers:
        if layer.name in plan.layers:
            writer.write(layer, plan.layers[layer.name])
    narrow_floats(quantized, plan)
    write_skipped(quantized, skipped, plan)
    if plan.format == "qoperator":
        lower(quantized, plan)
    else:
        TARGETS[plan.target].finish(quantized, layers, plan)
    quantized = readable_by_target(quantized, plan)
    if has_copies or plan.ties or plan.bodies:
        store_once(quantized)
    forget_inner_types(quantized)
    quantized.metadata_props["ptqflow.target"] = plan.target
    return quantized
