"""Turn a precision assignment into a plan: fit the activations' ranges, then the weights."""

import onnx_ir as ir

from ptqflow.backends.node_settings import Bits, NodeSettings
from ptqflow.backends.target import Target
from ptqflow.backends.writer.blocks import fits_block_kernel
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import QUANTIZED, Assignment, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.quantizer.assignment.half import half_layers
from ptqflow.quantizer.assignment.independence import SHARES_RUNS
from ptqflow.quantizer.fitting.activations import ActivationFitter
from ptqflow.quantizer.fitting.weights import fit_constant, weight_fitter


def fit(
    model: ir.Model,
    assignment: Assignment,
    statistics: Statistics,
    target: Target,
    options: QuantizeOptions,
    budgeted: Bits | None = None,
) -> Plan:
    """Fit all scales. `budgeted` has each node's weight bits, chosen for quantize.budget_mb."""
    graph, settings = model.graph, NodeSettings(model.graph, target, options)
    has_dynamic_nodes = any(decision.precision == "dynamic" for decision in assignment.values())
    plan = Plan(
        target=target.name,
        assignment=assignment,
        tensor_qparams=ActivationFitter(assignment, statistics, settings, "integer").fit(),
        tensor_qparams16=ActivationFitter(assignment, statistics, settings, "integer16").fit(),
        layers={},
        format=options.format,
        block_kernels=settings.uses_block_kernels(),
        half_layers=tuple(layer.name for layer in half_layers(assignment, settings, statistics)),
        token_ranges=has_dynamic_nodes and bool(graph.meta.get(SHARES_RUNS)),
        merges_gate_factors=target.capabilities.merges_gate_factors,
    )
    ties, bits = settings.ties, {**settings.default_bits(), **(budgeted or {})}
    for layer in layers_of(graph):
        if (precision := assignment[layer.name].precision) in QUANTIZED:
            around = (plan.qparams_at(layer.node, value) for value in (layer.input, layer.output))
            node_options = settings.options_with_bits(layer.node, bits.get(layer.name))
            fitter = weight_fitter(layer, precision, target, node_options, *around)
            plan.layers[layer.name] = fitter.nearest()
    for node, constants in constants_of(graph).items():
        if node in ties and _can_share(node, ties[node], plan):
            plan.ties[edit.name(node)] = ties[node].name
        elif (precision := plan.precision(node)) in ("weights", "dynamic"):
            node_options = settings.options_with_bits(node, bits.get(edit.name(node)))
            for constant in constants:
                plan.layers[constant.name] = fit_constant(constant, precision, target, node_options)
    return plan


def _can_share(lookup: ir.Node, layer: Layer, plan: Plan) -> bool:
    """Tell whether a tied embedding table can be read from the weights that its layer stores."""
    if (weights := plan.layers.get(layer.name)) is None:
        return plan.precision(lookup) == plan.precision(layer.node) == "float"
    is_packed = plan.block_kernels and fits_block_kernel(layer, weights.qparams)
    return plan.precision(lookup) == "weights" and (is_packed or not weights.qparams.blocks)
