"""Turn a precision assignment into a plan: fit the activations' ranges, then the weights."""

import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.backends.writer.blocks import fits_block_kernel
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import QUANTIZED, Assignment, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.ties import tied_layers
from ptqflow.quantizer.assignment.bits import Bits, default_bits, uses_block_kernels, with_bits
from ptqflow.quantizer.fitting.activations import fit_activations
from ptqflow.quantizer.fitting.constants import fit_constant
from ptqflow.quantizer.fitting.weights import weight_fitter


def fit(
    model: ir.Model,
    assignment: Assignment,
    statistics: Statistics,
    target: Target,
    options: QuantizeOptions,
    budgeted: Bits | None = None,
) -> Plan:
    """`budgeted` has the weights' bits that quantize.budget_mb led to."""
    graph, settings = model.graph, NodeSettings(model.graph, options)
    plan = Plan(
        target=target.name,
        assignment=assignment,
        tensor_qparams=fit_activations(graph, assignment, statistics, target, settings),
        tensor_qparams16=fit_activations(
            graph, assignment, statistics, target, settings, "integer16"
        ),
        layers={},
        format=options.format,
        block_kernels=uses_block_kernels(graph, target, options),
    )
    ties = tied_layers(graph) if target.capabilities.stores_constants else {}
    bits = {**default_bits(graph, ties, settings), **(budgeted or {})}

    def options_of(node: ir.Node) -> QuantizeOptions:
        return with_bits(settings.options(node), bits.get(edit.name(node)))

    for layer in layers_of(graph):
        if (precision := assignment[layer.name].precision) in QUANTIZED:
            around = (plan.qparams_at(layer.node, value) for value in (layer.input, layer.output))
            fitter = weight_fitter(layer, precision, target, options_of(layer.node), *around)
            plan.layers[layer.name] = fitter.nearest()
    for node, constants in constants_of(graph).items():
        if node in ties and _can_share(node, ties[node], plan):
            plan.ties[edit.name(node)] = ties[node].name
        elif (precision := plan.precision(node)) in ("weights", "dynamic"):
            node_options = options_of(node)
            for constant in constants:
                plan.layers[constant.name] = fit_constant(constant, precision, target, node_options)
    return plan


def _can_share(lookup: ir.Node, layer: Layer, plan: Plan) -> bool:
    """Tell whether a tied embedding table can be read from the weights that its layer stores."""
    if (weights := plan.layers.get(layer.name)) is None:
        return plan.precision(lookup) == plan.precision(layer.node) == "float"
    is_packed = plan.block_kernels and fits_block_kernel(layer, weights.qparams)
    return plan.precision(lookup) == "weights" and (is_packed or not weights.qparams.blocks)
