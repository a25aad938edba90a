"""Write a plan into a copy of its model. Every format starts as Q/DQ nodes."""

import onnx_ir as ir

from ptqflow.backends.targets import TARGETS, arithmetic_for
from ptqflow.backends.writer.activations import quantize_activations, write_skipped
from ptqflow.backends.writer.constants import write_constants, write_tied_tables
from ptqflow.backends.writer.half import write_half_floats
from ptqflow.backends.writer.layers import LayerWriter
from ptqflow.backends.writer.opset import guard_int8, limit_opset, working_copy, write_subgraphs
from ptqflow.backends.writer.qoperator import lower_to_qoperator
from ptqflow.core.plan import Plan
from ptqflow.graph.layer import layers_of
from ptqflow.graph.shapes import forget_inner_types
from ptqflow.graph.sharing import store_once
from ptqflow.runtime.session import SIMULATED


def write_qdq(model: ir.Model, plan: Plan) -> ir.Model:
    quantized = working_copy(model, plan)
    write_subgraphs(quantized, plan)
    # Layers are found by their float weights, so list them before those are replaced.
    layers = layers_of(quantized.graph)
    write_tied_tables(quantized, plan)
    has_copies = write_constants(quantized, plan)
    skipped = quantize_activations(quantized, plan)
    writer = LayerWriter(quantized, plan)
    for layer in layers:
        if layer.name in plan.layers:
            writer.write(layer, plan.layers[layer.name])
    write_half_floats(quantized, plan)
    write_skipped(quantized, skipped, plan)

    if plan.format == "qoperator":
        lower_to_qoperator(quantized, plan)
    else:
        TARGETS[plan.target].backend.finish(quantized, layers, plan)
    # ONNX Runtime's own back end has done this already, as part of `legalize` and `finish`.
    if arithmetic_for(plan.target) in SIMULATED:
        guard_int8(quantized, plan)
    quantized = limit_opset(quantized, plan)

    if has_copies or plan.ties or plan.subgraphs:
        store_once(quantized)
    forget_inner_types(quantized)
    quantized.metadata_props["ptqflow.target"] = plan.target
    return quantized
