"""The copy of a model that a plan is written into, at an opset that has the plan's types."""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.normalize.v1.opset import LOWEST_OPSET
from ptqflow.normalize.v2.opset import change_opset
from ptqflow.numerics.dtypes import DTYPES
from ptqflow.planning.plan import HALF, Plan
from ptqflow.targets import TARGETS

BLOCKS_OPSET = 21
LATER_IR_VERSION = 10


def working_copy(model: ir.Model, plan: Plan) -> ir.Model:
    grids = [*plan.grids.values(), *plan.wide_grids.values()]
    grids += [layer.grid for layer in plan.layers.values()]
    dtypes: set[str] = {grid.scheme.dtype for grid in grids}
    dtypes |= {precision for precision, _ in plan.placement.values() if precision in HALF}
    needs = [DTYPES[dtype].least_opset for dtype in dtypes]
    needs += [BLOCKS_OPSET for grid in grids if grid.blocks]
    copy = model.clone()
    if (opset := max([*needs, TARGETS[plan.target].least_opset])) <= LOWEST_OPSET:
        return copy
    if copy.opset_imports[""] < opset:
        copy = change_opset(copy, opset)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(copy)
    copy.ir_version = max(copy.ir_version, LATER_IR_VERSION)
    return copy


def readable_by_target(model: ir.Model, plan: Plan) -> ir.Model:
    """This uses the given model up."""
    most = TARGETS[plan.target].most_opset
    return change_opset(model, most) if model.opset_imports[""] > most else model
