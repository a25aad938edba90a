"""The precisions and codes of tables, recurrent matrices and other large constants."""

import dataclasses

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import QUANTIZED, Assignment, Decision, LayerWeights, Precision
from ptqflow.core.quant_params import QuantParams, Scheme, block_lengths, reduce_blocks
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.ties import tied_layers

REASONS: dict[Precision, str] = {
    "dynamic": "has an integer kernel",
    "weights": "stored as codes",
    "float": "only calibration data can show that its constant may be rounded",
}


def legal_precisions(
    own: list[Constant], target: Target, node_settings: NodeSettings
) -> list[Precision]:
    """For the node that reads these constants, the preferred one first."""
    node = own[0].node
    mode = node_settings.options(node).mode
    is_finite = all(np.isfinite(constant.matrix()).all() for constant in own)
    if not node_settings.is_included(node):
        return []
    if mode == "float" or not (target.stores_constants and is_finite):
        return []
    has_kernel = node.op_type == "LSTM" and not edit.attribute(node, "layout")
    measures = has_kernel and "dynamic" in target.modes and mode in ("auto", "dynamic")
    legal: list[Precision] = ["dynamic", "weights"] if measures else ["weights"]
    is_asked = node_settings.has_own_mode(node) or (
        mode in ("dynamic", "weights") and (own[0].is_table or own[0].is_recurrent)
    )
    return legal[:1] if is_asked else [*legal, "float"]


def assign_constants(
    graph: ir.Graph,
    assignment: Assignment,
    solved: Assignment,
    target: Target,
    node_settings: NodeSettings,
) -> Assignment:
    """For the nodes that read them, of those that are float so far."""
    placed: Assignment = {}
    left_out, ties = (
        node_settings.ruled_out(),
        tied_layers(graph) if target.stores_constants else {},
    )
    for node, own in constants_of(graph).items():
        name = edit.name(node)
        if assignment[name].precision != "float" or name in left_out:
            continue
        if not (legal := legal_precisions(own, target, node_settings)):
            continue
        if layer := ties.get(node):
            has_codes = assignment[layer.name].precision in QUANTIZED
            placed[name] = Decision("weights" if has_codes else "float", f"tied to {layer.name}")
        elif name in solved:
            placed[name] = solved[name]
        else:
            is_safe = own[0].is_table or own[0].is_recurrent or len(legal) == 1
            precision = legal[0] if is_safe else "float"
            placed[name] = Decision(precision, REASONS[precision])
    return placed


def fit_constant(
    constant: Constant, precision: Precision, target: Target, options: QuantizeOptions
) -> LayerWeights:
    matrix = constant.matrix()
    if precision == "dynamic":
        scheme = target.weight_scheme(options, can_saturate=True)
        return rounded_like(matrix, scheme, options.per_channel, None)
    blocks = table_blocks(constant, options.block)
    if blocks is None:
        options = dataclasses.replace(options, weight_dtype="int8")
    return rounded_like(matrix, target.weight_scheme(options, can_saturate=False), True, blocks)


def table_blocks(constant: Constant, size: int | None) -> tuple[int, ...] | None:
    """Two 4-bit codes share a byte, so a block must have an even length."""
    is_plain = constant.is_table and len(constant.shape) == 2 and constant.leading
    return block_lengths(constant.shape[1], size) if is_plain and size and not size % 2 else None


def rounded_like(
    matrix: np.ndarray, scheme: Scheme, by_row: bool, blocks: tuple[int, ...] | None
) -> LayerWeights:
    """Symmetric, since the LSTM's kernel takes one zero point for each direction."""
    if blocks:
        low, high = (reduce_blocks(f, matrix, blocks) for f in (np.minimum, np.maximum))
    else:
        low, high = (f(matrix, 2 if by_row else (1, 2), keepdims=True) for f in (np.min, np.max))
    peak = np.maximum(-low, high)
    scale = scheme.fit(-peak, peak).scale
    qparams = QuantParams(
        scheme, scale, np.full(scale.shape, scheme.middle, scheme.storage), blocks
    )
    return LayerWeights(qparams, qparams.quantize(matrix), None)
