"""The pass orders of earlier releases, which their stored plans still need.

A plan holds no graph, only the fingerprint of the normalized and rescaled float model. Recovering
the plan must rebuild that model bit for bit, and tests/released pins the result of each order.

- Before a pass changes its output, copy the old pass into this file and call the copy here.
- Before changing `normalize.py` after a release, copy its order here under the name in
  `core.plan.CURRENT_PASSES`, and give that constant a new name.
"""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.transforms import cleanup, names, opset
from ptqflow.transforms.axes import expand_axes
from ptqflow.transforms.branches import inline_constant_branches
from ptqflow.transforms.einsum import einsums_as_matmuls
from ptqflow.transforms.float16 import float16_to_float32
from ptqflow.transforms.fold_affine import fold_affine_maps
from ptqflow.transforms.fold_constants import fold_constants
from ptqflow.transforms.hard_sigmoid import expose_hard_sigmoids
from ptqflow.transforms.layers import standardize_layers
from ptqflow.transforms.normalize import normalize
from ptqflow.transforms.partly_quantized import hide_quantized_weights, restore_quantized_weights
from ptqflow.transforms.pools import expose_global_pools
from ptqflow.transforms.rescale import Entry, replay
from ptqflow.transforms.space_to_depth import fold_space_to_depth
from ptqflow.transforms.tied_tables import untie_tables
from ptqflow.transforms.unfuse import unfuse_layers


def rebuild(original: ir.Model, passes: str | None, rescales: list[Entry]) -> ir.Model:
    """Return the float model that a plan with these passes and rescales was made for."""
    model = RELEASED_ORDERS.get(passes or "", normalize)(original)
    replay(model, rescales)
    return model


def _v1(original: ir.Model) -> ir.Model:
    model = original.clone()
    cleanup.inline_functions_and_constants(model)
    model = opset.raise_opset(model)
    cleanup.lift_constants(model)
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


def _v2(original: ir.Model) -> ir.Model:
    model = original.clone()
    if model.opset_imports.get("", opset.MIN_OPSET) < opset.MIN_OPSET:
        opset.hide_unofficial(model)
    model = opset.reveal_unofficial(_v1(model))
    if model.opset_imports.get("", 0) > opset.MAX_OPSET:
        model = _v1(opset.change_opset(model, opset.MAX_OPSET))
    return _v1(model) if expand_axes(model) else model


def _v3(original: ir.Model) -> ir.Model:
    model = _v2(original)
    if expose_global_pools(model):
        cleanup.infer_types(model)
    return model


def _v4(original: ir.Model) -> ir.Model:
    model = original.clone()
    quantized_weights = hide_quantized_weights(model)
    model = _v3(model)
    while inline_constant_branches(model):
        quantized_weights |= hide_quantized_weights(model)
        model = _v3(model)
    if any([unfuse_layers(model), einsums_as_matmuls(model), untie_tables(model)]):
        model = _v3(model)
    restore_quantized_weights(model, quantized_weights)
    names.name_subgraph_nodes(model)
    return model


# Newest first. Plans of releases 0.1.0 and 0.2.0 do not say which of these made them.
RELEASED_ORDERS: dict[str, Callable[[ir.Model], ir.Model]] = {
    "v4": _v4,
    "v3": _v3,
    "v2": _v2,
    "v1": _v1,
}
