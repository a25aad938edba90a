"""Bring a model and its subgraphs to an opset that has the plan's types and suits the target."""

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.backends.ort import loading
from ptqflow.backends.targets import TARGETS, arithmetic_for
from ptqflow.backends.writer.blocks import runs_in_blocks
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import HALF, Plan
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.subgraphs import splice, subgraphs_of
from ptqflow.runtime.session import SIMULATED
from ptqflow.transforms.cleanup import EXPORTED_NAME
from ptqflow.transforms.hiding import attach_defaults, detach_defaults
from ptqflow.transforms.opset import MIN_OPSET, change_opset

# The opset in which DequantizeLinear got `block_size`, and the IR version that came with it.
BLOCKS_OPSET = 21
BLOCKS_IR_VERSION = 10


def working_copy(model: ir.Model, plan: Plan) -> ir.Model:
    """Return the copy of `model` that the plan is written into."""
    copy, opset = model.clone(), _required_opset(model, plan)
    for node in copy.graph.all_nodes():
        node.metadata_props.pop(EXPORTED_NAME, None)
    if opset <= MIN_OPSET:
        return copy
    if copy.opset_imports[""] < opset:
        copy = _at_opset(copy, opset)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(copy)
    copy.ir_version = max(copy.ir_version, BLOCKS_IR_VERSION)
    return copy


def write_subgraphs(model: ir.Model, plan: Plan) -> None:
    """Replace each subgraph with its quantized form, raised to the model's opset."""
    opset = model.opset_imports[""]
    for subgraph in subgraphs_of(model.graph) if plan.subgraphs else ():
        if (subplan := plan.subgraphs.get(subgraph.name)) and subplan.emitted:
            quantized = subplan.emitted.clone()
            if quantized.opset_imports[""] != opset:
                quantized = change_opset(quantized, opset)
                guard_int8(quantized, subplan)
            splice(model, subgraph, quantized)


def guard_int8(model: ir.Model, plan: Plan) -> None:
    """Keep a model with int8 activations loadable in ONNX Runtime from opset 21 on."""
    if TARGETS[plan.target].capabilities.max_opset < loading.OUTPUT_DTYPE_OPSET:
        return
    # ONNX Runtime's integer kernels need the zero points, but a simulation does not.
    if arithmetic_for(plan.target) in SIMULATED:
        loading.omit_int8_zero_points(model, plan)
    loading.guard_int8_before_floats(edit.Editor(model), plan)
    loading.guard_int8_matmuls(model)


def limit_opset(model: ir.Model, plan: Plan) -> ir.Model:
    """Lower the opset to one that the target reads. `model` must not be used afterwards."""
    limit = TARGETS[plan.target].capabilities.max_opset
    return _at_opset(model, limit) if model.opset_imports[""] > limit else model


def _required_opset(model: ir.Model, plan: Plan) -> int:
    weights = [plan.layers[x.name] for x in layers_of(model.graph) if _is_dequantized(x, plan)]
    all_qparams = [*plan.tensor_qparams.values(), *plan.tensor_qparams16.values()]
    all_qparams += [weight.qparams for weight in weights]
    dtypes: set[str] = {qparams.scheme.dtype for qparams in all_qparams}
    dtypes |= {precision for precision, _ in plan.assignment.values() if precision in HALF}

    opsets = [TARGETS[plan.target].capabilities.min_opset]
    opsets += [DTYPES[dtype].min_opset for dtype in dtypes]
    opsets += [BLOCKS_OPSET for qparams in all_qparams if qparams.blocks]
    for subplan in plan.subgraphs.values():
        if subplan.emitted and subplan.emitted.opset_imports[""] > model.opset_imports[""]:
            opsets.append(subplan.emitted.opset_imports[""])
    return max(opsets)


def _is_dequantized(layer: Layer, plan: Plan) -> bool:
    """Tell whether a DequantizeLinear may have to read this layer's weights."""
    if layer.name not in plan.layers or plan.precision(layer.node) == "weights16":
        return False
    return not runs_in_blocks(layer, plan)


def _at_opset(model: ir.Model, opset: int) -> ir.Model:
    # The converter would turn optional inputs that have defaults into constants.
    defaults = detach_defaults(model, model.graph.inputs)
    converted = change_opset(model, opset)
    attach_defaults(converted, defaults)
    return converted
