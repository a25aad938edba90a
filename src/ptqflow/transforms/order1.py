"""The order of the rewrites."""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.transforms.cleanup import drop_no_ops, name_nodes, unlist_initializers
from ptqflow.transforms.float16 import widen_float16
from ptqflow.transforms.fold_affine import fold_affine_maps
from ptqflow.transforms.fold_constants import fold_constants
from ptqflow.transforms.hard_sigmoid import expose_hard_sigmoids
from ptqflow.transforms.layers import standardize_layers
from ptqflow.transforms.opset import raise_opset
from ptqflow.transforms.space_to_depth import fold_space_to_depth


def normalize(original: ir.Model) -> ir.Model:
    """A copy that computes the same outputs from the same inputs."""
    model = original.clone()
    common.InlinePass()(model)
    common.RemoveUnusedFunctionsPass()(model)
    common.TopologicalSortPass()(model)
    unlist_initializers(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    model = raise_opset(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.NameFixPass()(model)
    name_nodes(model)
    widen_float16(model)
    common.RemoveUnusedNodesPass()(model)
    fold_constants(model)
    infer_types(model)
    drop_no_ops(model)
    expose_hard_sigmoids(model)
    standardize_layers(model)
    fold_space_to_depth(model)
    fold_affine_maps(model)
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    infer_types(model)
    return model


def infer_types(model: ir.Model) -> None:
    """Derive the inner tensors' types and shapes afresh: exporters leave stale ones behind."""
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    declared = [(value, value.shape) for value in (*model.graph.inputs, *model.graph.outputs)]
    for value, shape in declared:
        if shape is not None:
            value.shape = ir.Shape([None if isinstance(n, int) and n <= 0 else n for n in shape])
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for value, shape in declared:
        value.shape = shape
