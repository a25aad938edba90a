"""List the precisions that the solver may choose for a layer, or a node with large constants."""

import numpy as np

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.settings import check_node_settings
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import QUANTIZED, Assignment, Decision, Precision
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.layer import Layer
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.quantizer.assignment.independence import SHARES_RUNS, may_choose_dynamic
from ptqflow.quantizer.masks.ranges import NO_RANGE, lacks_range

FRONT_END = "part of a signal front end, whose level may differ from calibration's"
CONSTANT_REASONS: dict[Precision, str] = {
    "dynamic": "has an integer kernel",
    "weights": "stored as integers",
    "float": "only calibration data can show that its constant may be quantized",
}


def preferred_precision(layer: Layer, settings: NodeSettings, statistics: Statistics) -> Decision:
    """Return the most quantized precision that the mode asks for and the layer can take."""
    target, options = settings.target, settings.options(layer.node)
    check_node_settings(target, options)
    if options.mode == "float":
        return Decision("float", "its mode is float")
    bias = layer.bias()
    if not np.isfinite(layer.matrix()).all() or (bias is not None and not np.isfinite(bias).all()):
        return Decision("float", "its weights hold NaN or infinity")
    at_input, at_output = (statistics.get(edit.name(v)) for v in (layer.input, layer.output))
    if any(observed and observed.non_finite for observed in (at_input, at_output)):
        return Decision("float", "NaN or infinity passes through it")
    if options.mode == "weights":
        if options.block and not layer.blocks(options.block):
            return Decision("weights", "8 bits: it fills no block")
        return Decision("weights", "its mode is weights")

    runnable = _runnable_precisions(layer, target, options)
    if layer.is_conv and "dynamic" in runnable and settings.graph.meta.get(SHARES_RUNS):
        runnable.remove("dynamic")  # Only a MatMul can have a range for each token.
    if "integer" not in runnable:
        return Decision("weights", f"no integer kernel for this {layer.node.op_type}")
    if options.mode == "dynamic":
        if "dynamic" not in runnable:
            return Decision("weights", "a dynamic Conv is slow, and needs format qoperator")
        return Decision("dynamic", "quantize.mode is dynamic")
    if layer.node in settings.front_end:
        return Decision("weights" if "weights" in runnable else "float", FRONT_END)
    if reason := why_uncalibrated(layer.input, *layer.node.outputs):
        if "dynamic" in runnable and options.mode == "auto" and options.allows_dynamic:
            return Decision("dynamic", reason)
        return Decision("weights" if "weights" in runnable else "float", reason)
    if lacks_range(at_input):
        return Decision("weights", NO_RANGE)
    return Decision("integer", "has an integer kernel")


def fallback_precisions(
    layer: Layer, preferred: Precision, settings: NodeSettings
) -> list[Precision]:
    """List the precisions more accurate than `preferred`. Empty if the user fixed the precision."""
    options = settings.options(layer.node)
    is_open = options.mode in ("auto", "static") and not settings.is_fixed(layer.node)
    if not is_open or preferred not in ("integer", "dynamic", "weights"):
        return []
    runnable = _runnable_precisions(layer, settings.target, options)
    may_be_dynamic = may_choose_dynamic(settings.graph, options, settings.target)
    later = runnable[runnable.index(preferred) + 1 :]
    return [p for p in later if p != "dynamic" or (may_be_dynamic and not layer.is_conv)]


def _runnable_precisions(layer: Layer, target: Target, options: QuantizeOptions) -> list[Precision]:
    """List what the target can run, the most quantized first. "float" includes float16."""
    if not _has_integer_kernel(layer, target):
        return ["weights", "float"]
    if target.capabilities.int16_dtype or target.capabilities.integers_only:
        return target.static_precisions(options)
    modes = target.capabilities.modes
    precisions: list[Precision] = ["integer"]
    # A dynamic Conv needs the slow ConvInteger, so it is offered only in the qoperator format.
    is_slow = layer.is_conv and options.format != "qoperator"
    if "dynamic" in modes and not is_slow and not options.has_wide_activations:
        precisions.append("dynamic")
    if "weights" in modes:
        precisions.append("weights")
    return [*precisions, "float"]


def _has_integer_kernel(layer: Layer, target: Target) -> bool:
    kind = layer.node.op_type
    if kind not in target.operators.layers or layer.input.const_value is not None:
        return False
    if kind == "ConvTranspose":
        return edit.attribute(layer.node, "group", 1) == 1 or target.capabilities.integers_only
    return layer.is_plain


def legal_precisions(constants: list[Constant], settings: NodeSettings) -> list[Precision]:
    """List the precisions of the node that reads `constants`, the preferred one first.

    The list is empty if the constants cannot be quantized at all.
    """
    node, capabilities = constants[0].node, settings.target.capabilities
    mode = settings.options(node).mode
    if mode == "float" or not capabilities.stores_constants or not settings.is_included(node):
        return []
    if not all(np.isfinite(constant.matrix()).all() for constant in constants):
        return []
    # The kernel takes one range from all the samples and time steps of a run.
    is_alone = not settings.graph.meta.get(SHARES_RUNS)
    has_kernel = node.op_type == "LSTM" and not edit.attribute(node, "layout") and is_alone
    may_be_dynamic = has_kernel and "dynamic" in capabilities.modes and mode in ("auto", "dynamic")
    legal: list[Precision] = ["dynamic", "weights"] if may_be_dynamic else ["weights"]
    is_requested = mode in ("dynamic", "weights") and _is_weight(constants[0])
    return legal[:1] if is_requested or settings.has_own_mode(node) else [*legal, "float"]


def assign_constants(
    assignment: Assignment, solved: Assignment, settings: NodeSettings
) -> Assignment:
    """Choose a precision for each float node with a large constant, such as an embedding table."""
    decided: Assignment = {}
    ruled_out = settings.ruled_out()
    for node, constants in constants_of(settings.graph).items():
        name = edit.name(node)
        is_open = assignment[name].precision == "float" and name not in ruled_out
        if not is_open or not (legal := legal_precisions(constants, settings)):
            continue
        if layer := settings.ties.get(node):
            quantized = assignment[layer.name].precision in QUANTIZED
            decided[name] = Decision("weights" if quantized else "float", f"tied to {layer.name}")
        elif name in solved:
            decided[name] = solved[name]
        else:
            precision = legal[0] if _is_weight(constants[0]) or len(legal) == 1 else "float"
            decided[name] = Decision(precision, CONSTANT_REASONS[precision])
    return decided


def _is_weight(constant: Constant) -> bool:
    """Whether the constant is of a kind that is safe to quantize without calibration data."""
    return constant.is_table or constant.is_recurrent
