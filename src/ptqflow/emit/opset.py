"""The copy of a model that a plan is written into, at an opset that has the plan's types."""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.emit.blocks import runs_in_blocks
from ptqflow.graph.bodies import bodies_of, splice
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.normalize.v1.opset import LOWEST_OPSET
from ptqflow.normalize.v2.opset import change_opset
from ptqflow.normalize.v5.names import EXPORTED_NAME
from ptqflow.normalize.v5.optional import attach_defaults, detach_defaults
from ptqflow.numerics.dtypes import DTYPES
from ptqflow.planning.plan import HALF, Plan
from ptqflow.targets import TARGETS

BLOCKS_OPSET = 21
LATER_IR_VERSION = 10


def working_copy(model: ir.Model, plan: Plan) -> ir.Model:
    grids = [*plan.grids.values(), *plan.wide_grids.values()]
    grids += [plan.layers[x.name].grid for x in layers_of(model.graph) if _is_dequantized(x, plan)]
    dtypes: set[str] = {grid.scheme.dtype for grid in grids}
    dtypes |= {precision for precision, _ in plan.placement.values() if precision in HALF}
    needs = [DTYPES[dtype].least_opset for dtype in dtypes]
    needs += [BLOCKS_OPSET for grid in grids if grid.blocks]
    inner = (body.emitted.opset_imports[""] for body in plan.bodies.values() if body.emitted)
    needs += [opset for opset in inner if opset > model.opset_imports[""]]
    copy = model.clone()
    for node in copy.graph.all_nodes():
        node.metadata_props.pop(EXPORTED_NAME, None)
    opset = max([*needs, TARGETS[plan.target].least_opset])
    if opset <= LOWEST_OPSET:
        return copy
    if copy.opset_imports[""] < opset:
        copy = _at_opset(copy, opset)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(copy)
    copy.ir_version = max(copy.ir_version, LATER_IR_VERSION)
    return copy


def write_bodies(model: ir.Model, plan: Plan) -> None:
    opset = model.opset_imports[""]
    for body in bodies_of(model.graph) if plan.bodies else ():
        if (own := plan.bodies.get(body.name)) and own.emitted:
            lifted = own.emitted.clone()
            if lifted.opset_imports[""] != opset:
                lifted = change_opset(lifted, opset)
                TARGETS[plan.target].adapt_to_opset(lifted, own)
            splice(model, body, lifted)


def _is_dequantized(layer: Layer, plan: Plan) -> bool:
    has_codes = layer.name in plan.layers and plan.precision(layer.node) != "weights16"
    return has_codes and not runs_in_blocks(layer, plan)


def readable_by_target(model: ir.Model, plan: Plan) -> ir.Model:
    """This uses the given model up."""
    most = TARGETS[plan.target].most_opset
    return _at_opset(model, most) if model.opset_imports[""] > most else model


def _at_opset(model: ir.Model, opset: int) -> ir.Model:
    """The conversion alone would make constants of optional inputs."""
    defaults = detach_defaults(model, model.graph.inputs)
    attach_defaults(converted := change_opset(model, opset), defaults)
    return converted
