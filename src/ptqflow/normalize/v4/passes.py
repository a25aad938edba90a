"""The order of the rewrites."""

import onnx_ir as ir

from ptqflow.normalize.v3 import passes as v3
from ptqflow.normalize.v4.branches import inline_constant_branches
from ptqflow.normalize.v4.einsum import einsums_as_matmuls
from ptqflow.normalize.v4.fused import unfuse_layers
from ptqflow.normalize.v4.held import hold_quantized_weights, release
from ptqflow.normalize.v4.names import name_inner_nodes
from ptqflow.normalize.v4.tables import untie_tables


def normalize(original: ir.Model) -> ir.Model:
    model = original.clone()
    held = hold_quantized_weights(model)
    model = v3.normalize(model)
    while inline_constant_branches(model):
        held |= hold_quantized_weights(model)
        model = v3.normalize(model)
    if sum(respell(model) for respell in (unfuse_layers, einsums_as_matmuls, untie_tables)):
        model = v3.normalize(model)
    release(model, held)
    name_inner_nodes(model)
    return model
