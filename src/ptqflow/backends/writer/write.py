"""Write a plan into a copy of its model. Every format starts as Q/DQ nodes."""

import onnx_ir as ir

from ptqflow.backends.targets import TARGETS
from ptqflow.backends.writer.activations import quantize_activations, skipped_in, write_skipped
from ptqflow.backends.writer.constants import write_constants, write_tied_tables
from ptqflow.backends.writer.half import narrow_floats
from ptqflow.backends.writer.layers import LayerWriter
from ptqflow.backends.writer.opset import readable_by_target, working_copy, write_subgraphs
from ptqflow.backends.writer.qoperator import lower
from ptqflow.core.plan import Plan
from ptqflow.graph.layer import layers_of
from ptqflow.graph.shapes import forget_inner_types
from ptqflow.graph.sharing import store_once


def write_qdq(model: ir.Model, plan: Plan) -> ir.Model:
    quantized = working_copy(model, plan)
    write_subgraphs(quantized, plan)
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
    if has_copies or plan.ties or plan.subgraphs:
        store_once(quantized)
    forget_inner_types(quantized)
    quantized.metadata_props["ptqflow.target"] = plan.target
    return quantized
