"""The precisions of nodes that read embedding tables, recurrent matrices or large constants."""

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.core.plan import QUANTIZED, Assignment, Decision, Precision
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.ties import tied_layers

REASONS: dict[Precision, str] = {
    "dynamic": "has an integer kernel",
    "weights": "stored as integers",
    "float": "only calibration data can show that its constant may be quantized",
}


def legal_precisions(
    constants: list[Constant], target: Target, settings: NodeSettings
) -> list[Precision]:
    """List the precisions of the node that reads `constants`, the preferred one first.

    The list is empty if the constants cannot be quantized at all.
    """
    node, capabilities = constants[0].node, target.capabilities
    mode = settings.options(node).mode
    if mode == "float" or not capabilities.stores_constants or not settings.is_included(node):
        return []
    if not all(np.isfinite(constant.matrix()).all() for constant in constants):
        return []
    has_kernel = node.op_type == "LSTM" and not edit.attribute(node, "layout")
    may_be_dynamic = has_kernel and "dynamic" in capabilities.modes and mode in ("auto", "dynamic")
    legal: list[Precision] = ["dynamic", "weights"] if may_be_dynamic else ["weights"]
    is_requested = mode in ("dynamic", "weights") and _is_weight(constants[0])
    return legal[:1] if is_requested or settings.has_own_mode(node) else [*legal, "float"]


def assign_constants(
    graph: ir.Graph,
    assignment: Assignment,
    solved: Assignment,
    target: Target,
    settings: NodeSettings,
) -> Assignment:
    """Decide the nodes that read large constants, and that are float so far."""
    decided: Assignment = {}
    ruled_out = settings.ruled_out()
    ties = tied_layers(graph) if target.capabilities.stores_constants else {}
    for node, constants in constants_of(graph).items():
        name = edit.name(node)
        if assignment[name].precision != "float" or name in ruled_out:
            continue
        if not (legal := legal_precisions(constants, target, settings)):
            continue
        if layer := ties.get(node):
            is_quantized = assignment[layer.name].precision in QUANTIZED
            decided[name] = Decision(
                "weights" if is_quantized else "float", f"tied to {layer.name}"
            )
        elif name in solved:
            decided[name] = solved[name]
        else:
            precision = legal[0] if _is_weight(constants[0]) or len(legal) == 1 else "float"
            decided[name] = Decision(precision, REASONS[precision])
    return decided


def _is_weight(constant: Constant) -> bool:
    """Tables and recurrent matrices tolerate rounding. Any other constant could be anything."""
    return constant.is_table or constant.is_recurrent
