"""How much each layer alone, with the rounding of its input and output, disturbs the outputs."""

import onnx_ir as ir

from ptqflow.base.progress import progress
from ptqflow.emit.write import emit
from ptqflow.evaluation.accuracy import Reference
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.planning.plan import Decision, Plan
from ptqflow.targets import arithmetic_for

MOST_SAMPLES = 8


def measure_sensitivity(model: ir.Model, plan: Plan, reference: Reference) -> dict[str, float]:
    """The output SQNR in dB with only that layer quantized, the most harmful layer first.

    The plan's layers must have been refined apart, so that none makes up for another.
    """
    layers = [layer for layer in layers_of(model.graph) if layer.name in plan.layers]
    arithmetic = arithmetic_for(plan.target)
    sqnr = {
        layer.name: reference.compare(emit(model, _alone(plan, layer)), arithmetic)["sqnr_db"]
        for layer in progress(layers, "Sensitivity")
    }
    return dict(sorted(sqnr.items(), key=lambda item: item[1]))


def _alone(plan: Plan, layer: Layer) -> Plan:
    nodes, tensors = [layer.node], []
    if plan.placement[layer.name].precision == "integer":
        tensors = [layer.input]
        if layer.is_conv:
            clamped = roles.after_clamp(layer.output)
            tensors += [layer.output, clamped]
            nodes.append(edit.producer(clamped))
    placement = dict.fromkeys(plan.placement, Decision("float", "not the layer under test"))
    placement |= {name: plan.placement[name] for name in map(edit.name, nodes)}
    grids = {name: plan.grids[name] for name in map(edit.name, tensors) if name in plan.grids}
    return Plan(plan.target, placement, grids, {layer.name: plan.layers[layer.name]}, plan.format)
