"""The order of the rewrites."""

import onnx_ir as ir

from ptqflow.transforms import order3 as v3
from ptqflow.transforms.branches import inline_constant_branches
from ptqflow.transforms.einsum import einsums_as_matmuls
from ptqflow.transforms.names import name_inner_nodes
from ptqflow.transforms.partly_quantized import hold_quantized_weights, release
from ptqflow.transforms.tied_tables import untie_tables
from ptqflow.transforms.unfuse import unfuse_layers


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
