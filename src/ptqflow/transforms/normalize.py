"""Normalize a float model: rewrite its graph into the standard form that the quantizer expects.

Each function calls the next: `normalize`, `expose_layers`, `simplify`, `adapt_to_runtime`, `fold`.
Each returns a copy. Stored plans depend on the exact result of each function, down to the tensor
names, so read `released.py` before changing a pass or the order of the passes. Earlier releases
ran them without `keep_small`, which keeps folding from making the model much larger.
"""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph.constants import has_float_weights
from ptqflow.graph.edit import rename_repeated_tensors
from ptqflow.graph.feeding import optional_inputs
from ptqflow.graph.files import FILE_BYTES
from ptqflow.graph.roles import is_quantized
from ptqflow.graph.subgraphs import refuse_hidden_weights
from ptqflow.transforms import cleanup, hiding, opset
from ptqflow.transforms.axes import expand_axes
from ptqflow.transforms.einsum import einsums_as_matmuls
from ptqflow.transforms.fold_affine import fold_affine_maps, fold_scalars_forward
from ptqflow.transforms.fold_constants import fold_constants, inline_constant_branches
from ptqflow.transforms.hard_sigmoid import expose_hard_sigmoids, round_slopes
from ptqflow.transforms.heads import simplify_head
from ptqflow.transforms.layers import standardize_layers, untie_tables
from ptqflow.transforms.pools import expose_global_pools
from ptqflow.transforms.space_to_depth import fold_space_to_depth
from ptqflow.transforms.unfuse import unfuse_layers
from ptqflow.utils.errors import InputError


def normalize(original: ir.Model) -> ir.Model:
    """Return a normalized copy that computes the same outputs from the same inputs."""
    refuse_if_quantized(original)
    model = original.clone()
    rename_repeated_tensors(model)
    cleanup.record_repeated_node_names(model)

    # Hide the defaults of optional inputs, or the passes would fold them as constants.
    defaults = hiding.detach_defaults(model, optional_inputs(model))
    model = expose_layers(model, keep_small=True)
    fold_scalars_forward(model)
    round_slopes(model)
    simplify_head(model)
    hiding.attach_defaults(model, defaults)
    hiding.read_through_identities(model)
    refuse_hidden_weights(model.graph)
    # The size travels with the normalized model, to be compared with the quantized one's.
    if size := original.graph.meta.get(FILE_BYTES):
        model.graph.metadata_props[FILE_BYTES] = str(size)
    return model


def refuse_if_quantized(model: ir.Model) -> None:
    """Refuse a model with nothing left to quantize. A partly quantized model is accepted."""
    if is_quantized(model) and not has_float_weights(model):
        raise InputError("The model is already quantized.\nStart from its float model.")


def expose_layers(original: ir.Model, keep_small: bool = False) -> ir.Model:
    """Simplify the model, and turn constant Ifs, Einsums and fused operators into plain layers."""
    model = original.clone()
    quantized_weights = hiding.hide_quantized_weights(model)
    # Simplify again after each rewrite below, since its new nodes may be foldable.
    model = simplify(model, keep_small)
    while inline_constant_branches(model):
        quantized_weights |= hiding.hide_quantized_weights(model)
        model = simplify(model, keep_small)
    if any([unfuse_layers(model), einsums_as_matmuls(model), untie_tables(model)]):
        model = simplify(model, keep_small)
    hiding.inputs_to_initializers(model, quantized_weights)
    cleanup.name_subgraph_nodes(model)
    return model


def simplify(original: ir.Model, keep_small: bool = False) -> ir.Model:
    model = adapt_to_runtime(original, keep_small)
    if expose_global_pools(model):
        cleanup.infer_types(model)
    return model


def adapt_to_runtime(original: ir.Model, keep_small: bool = False) -> ir.Model:
    """Run `fold`, then rewrite any opset, Resize or Pad that ONNX Runtime cannot run quantized."""
    model = original.clone()
    if model.opset_imports.get("", opset.MIN_OPSET) < opset.MIN_OPSET:
        opset.hide_unofficial(model)
    model = opset.reveal_unofficial(fold(model, keep_small))
    if model.opset_imports.get("", 0) > opset.MAX_OPSET:
        model = fold(opset.change_opset(model, opset.MAX_OPSET), keep_small)
    return fold(model, keep_small) if expand_axes(model) else model


def fold(original: ir.Model, keep_small: bool = False) -> ir.Model:
    """Return a cleaned-up copy, with constants, BatchNorms and scalings folded into the weights."""
    model = original.clone()
    cleanup.inline_functions_and_constants(model)
    model = opset.raise_opset(model)
    cleanup.lift_constants(model)  # The opset converter adds Constant nodes.
    cleanup.name_nodes(model)
    cleanup.float16_to_float32(model)
    common.RemoveUnusedNodesPass()(model)

    fold_constants(model, keep_small)
    cleanup.infer_types(model)
    cleanup.drop_no_ops(model)
    expose_hard_sigmoids(model)
    standardize_layers(model)
    fold_space_to_depth(model)
    fold_affine_maps(model, keep_small)

    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    cleanup.infer_types(model)
    return model
