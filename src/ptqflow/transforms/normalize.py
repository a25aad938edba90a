"""The passes that normalize a model, in the order in which they run.

Stored plans depend on the exact result, names included. Read `released.py` before changing a pass
or this order.
"""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph.constants import has_float_weights
from ptqflow.graph.edit import rename_repeated_tensors
from ptqflow.graph.optional_inputs import optional_inputs
from ptqflow.graph.roles import is_quantized
from ptqflow.graph.subgraphs import refuse_hidden_weights
from ptqflow.transforms import cleanup, names, opset
from ptqflow.transforms.axes import expand_axes
from ptqflow.transforms.branches import inline_constant_branches
from ptqflow.transforms.einsum import einsums_as_matmuls
from ptqflow.transforms.float16 import float16_to_float32
from ptqflow.transforms.fold_affine import fold_affine_maps
from ptqflow.transforms.fold_constants import fold_constants
from ptqflow.transforms.hard_sigmoid import expose_hard_sigmoids
from ptqflow.transforms.layers import standardize_layers
from ptqflow.transforms.optional_inputs import (
    attach_defaults,
    detach_defaults,
    read_through_identities,
)
from ptqflow.transforms.partly_quantized import hide_quantized_weights, restore_quantized_weights
from ptqflow.transforms.pools import expose_global_pools
from ptqflow.transforms.space_to_depth import fold_space_to_depth
from ptqflow.transforms.tied_tables import untie_tables
from ptqflow.transforms.unfuse import unfuse_layers
from ptqflow.utils.errors import InputError


def normalize(original: ir.Model) -> ir.Model:
    """Return a normalized copy that computes the same outputs from the same inputs."""
    refuse_if_quantized(original)
    model = original.clone()
    rename_repeated_tensors(model)
    names.record_repeated_node_names(model)

    # The passes would fold these initializers, so they pose as plain inputs until the end.
    defaults = detach_defaults(model, optional_inputs(model))
    quantized_weights = hide_quantized_weights(model)

    # Each rewrite can expose more to fold, so another simplification follows it.
    model = _simplify(model)
    while inline_constant_branches(model):
        quantized_weights |= hide_quantized_weights(model)
        model = _simplify(model)
    if any([unfuse_layers(model), einsums_as_matmuls(model), untie_tables(model)]):
        model = _simplify(model)

    restore_quantized_weights(model, quantized_weights)
    names.name_subgraph_nodes(model)
    attach_defaults(model, defaults)
    read_through_identities(model)
    refuse_hidden_weights(model.graph)
    return model


def refuse_if_quantized(model: ir.Model) -> None:
    """Refuse a model with nothing left to quantize. A partly quantized model is accepted."""
    if is_quantized(model) and not has_float_weights(model):
        raise InputError(
            "The model is already quantized.\nStart from the float model that it was made from."
        )


def _simplify(model: ir.Model) -> ir.Model:
    """Fold the model, and bring it to an opset and to operators that ONNX Runtime runs well."""
    if model.opset_imports.get("", opset.MIN_OPSET) < opset.MIN_OPSET:
        opset.hide_unofficial(model)
    model = opset.reveal_unofficial(_fold(model))
    if model.opset_imports.get("", 0) > opset.MAX_OPSET:
        model = _fold(opset.change_opset(model, opset.MAX_OPSET))
    if expand_axes(model):
        model = _fold(model)
    if expose_global_pools(model):
        cleanup.infer_types(model)
    return model


def _fold(original: ir.Model) -> ir.Model:
    """Return a cleaned-up copy with all that is constant folded into the layers' weights."""
    model = original.clone()
    cleanup.inline_functions_and_constants(model)
    model = opset.raise_opset(model)
    cleanup.lift_constants(model)  # The opset converter adds Constant nodes.
    names.name_nodes(model)
    float16_to_float32(model)
    common.RemoveUnusedNodesPass()(model)

    fold_constants(model)
    cleanup.infer_types(model)
    cleanup.drop_no_ops(model)
    expose_hard_sigmoids(model)
    standardize_layers(model)
    fold_space_to_depth(model)
    fold_affine_maps(model)

    cleanup.drop_unused(model)
    cleanup.infer_types(model)
    return model
