"""The copy of a model that a plan is written into, at an opset that has the plan's types."""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.normalize.v2.opset import change_opset
from ptqflow.planning.half import BFLOAT16_OPSET
from ptqflow.planning.plan import Plan

# For 4-bit and 16-bit codes, and for blocks.
LATER_GRIDS_OPSET = 21
LATER_IR_VERSION = 10


def working_copy(model: ir.Model, plan: Plan) -> ir.Model:
    grids = [*plan.grids.values(), *(layer.grid for layer in plan.layers.values())]
    if any(decision.precision == "bfloat16" for decision in plan.placement.values()):
        opset = BFLOAT16_OPSET
    elif any(grid.scheme.bits != 8 or grid.blocks for grid in grids):
        opset = LATER_GRIDS_OPSET
    else:
        return model.clone()
    copy = model.clone()
    if copy.opset_imports[""] < opset:
        copy = change_opset(copy, opset)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(copy)
    copy.ir_version = max(copy.ir_version, LATER_IR_VERSION)
    return copy
