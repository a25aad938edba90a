"""The copy of a model that a plan is written into, at an opset that has the plan's types."""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.backends.targets import TARGETS
from ptqflow.backends.writer.blocks import runs_in_blocks
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import HALF, Plan
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.subgraphs import splice, subgraphs_of
from ptqflow.transforms.names import EXPORTED_NAME
from ptqflow.transforms.opset import MIN_OPSET, change_opset
from ptqflow.transforms.optional_inputs import attach_defaults, detach_defaults

BLOCKS_OPSET = 21
LATER_IR_VERSION = 10


def working_copy(model: ir.Model, plan: Plan) -> ir.Model:
    tensor_qparams = [*plan.tensor_qparams.values(), *plan.tensor_qparams16.values()]
    tensor_qparams += [
        plan.layers[x.name].qparams for x in layers_of(model.graph) if _is_dequantized(x, plan)
    ]
    dtypes: set[str] = {qparams.scheme.dtype for qparams in tensor_qparams}
    dtypes |= {precision for precision, _ in plan.assignment.values() if precision in HALF}
    needs = [DTYPES[dtype].min_opset for dtype in dtypes]
    needs += [BLOCKS_OPSET for qparams in tensor_qparams if qparams.blocks]
    inner = (
        subgraph.emitted.opset_imports[""]
        for subgraph in plan.subgraphs.values()
        if subgraph.emitted
    )
    needs += [opset for opset in inner if opset > model.opset_imports[""]]
    copy = model.clone()
    for node in copy.graph.all_nodes():
        node.metadata_props.pop(EXPORTED_NAME, None)
    opset = max([*needs, TARGETS[plan.target].min_opset])
    if opset <= MIN_OPSET:
        return copy
    if copy.opset_imports[""] < opset:
        copy = _at_opset(copy, opset)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(copy)
    copy.ir_version = max(copy.ir_version, LATER_IR_VERSION)
    return copy


def write_subgraphs(model: ir.Model, plan: Plan) -> None:
    opset = model.opset_imports[""]
    for subgraph in subgraphs_of(model.graph) if plan.subgraphs else ():
        if (own := plan.subgraphs.get(subgraph.name)) and own.emitted:
            lifted = own.emitted.clone()
            if lifted.opset_imports[""] != opset:
                lifted = change_opset(lifted, opset)
                TARGETS[plan.target].adapt_to_opset(lifted, own)
            splice(model, subgraph, lifted)


def _is_dequantized(layer: Layer, plan: Plan) -> bool:
    has_codes = layer.name in plan.layers and plan.precision(layer.node) != "weights16"
    return has_codes and not runs_in_blocks(layer, plan)


def readable_by_target(model: ir.Model, plan: Plan) -> ir.Model:
    """This uses the given model up."""
    most = TARGETS[plan.target].max_opset
    return _at_opset(model, most) if model.opset_imports[""] > most else model


def _at_opset(model: ir.Model, opset: int) -> ir.Model:
    """The conversion alone would make constants of optional inputs."""
    defaults = detach_defaults(model, model.graph.inputs)
    attach_defaults(converted := change_opset(model, opset), defaults)
    return converted
