"""The precisions that a weighted layer may take. The solver chooses among them."""

import numpy as np

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.schemes import static_precisions
from ptqflow.backends.settings import check_node_settings
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Decision, Precision
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.quantizer.masks.ranges import NO_RANGE, lacks_range


def preferred_precision(
    layer: Layer, target: Target, options: QuantizeOptions, statistics: Statistics | None
) -> Decision:
    """Return the most quantized precision that the mode asks for and the layer can take."""
    check_node_settings(target, options)
    if options.mode == "float":
        return Decision("float", "its mode is float")
    bias = layer.bias()
    if not np.isfinite(layer.matrix()).all() or (bias is not None and not np.isfinite(bias).all()):
        return Decision("float", "its weights hold NaN or infinity")
    at_input, at_output = (
        (statistics or {}).get(edit.name(value)) for value in (layer.input, layer.output)
    )
    if any(observed and observed.non_finite for observed in (at_input, at_output)):
        return Decision("float", "NaN or infinity passes through it")
    if options.mode == "weights":
        if options.block and not layer.blocks(options.block):
            return Decision("weights", "8 bits: it fills no block")
        return Decision("weights", "its mode is weights")

    runnable = _runnable_precisions(layer, target, options)
    if "integer" not in runnable:
        return Decision("weights", f"no integer kernel for this {layer.node.op_type}")
    if options.mode == "dynamic":
        if "dynamic" not in runnable:
            return Decision("weights", "a dynamic Conv is slow, and needs format qoperator")
        return Decision("dynamic", "quantize.mode is dynamic")
    if reason := why_uncalibrated(layer.input, *layer.node.outputs):
        if "dynamic" in runnable and options.mode == "auto" and options.allows_dynamic:
            return Decision("dynamic", reason)
        return Decision("weights" if "weights" in runnable else "float", reason)
    if lacks_range(at_input):
        return Decision("weights", NO_RANGE)
    return Decision("integer", "has an integer kernel")


def fallback_precisions(
    layer: Layer, preferred: Precision, target: Target, settings: NodeSettings
) -> list[Precision]:
    """List the more accurate precisions that may replace `preferred`, unless the user fixed it."""
    options = settings.options(layer.node)
    is_open = options.mode in ("auto", "static") and not settings.is_fixed(layer.node)
    if not is_open or preferred not in ("integer", "dynamic", "weights"):
        return []
    runnable = _runnable_precisions(layer, target, options)
    may_be_dynamic = options.mode == "auto" and options.allows_dynamic and not layer.is_conv
    later = runnable[runnable.index(preferred) + 1 :]
    return [precision for precision in later if precision != "dynamic" or may_be_dynamic]


def _runnable_precisions(layer: Layer, target: Target, options: QuantizeOptions) -> list[Precision]:
    """List what the target can run, the most quantized first. "float" includes float16."""
    if not _has_integer_kernel(layer, target):
        return ["weights", "float"]
    if target.capabilities.int16_dtype:
        return static_precisions(target, options)
    modes = target.capabilities.modes
    precisions: list[Precision] = ["integer"]
    # ConvInteger is slow, so only those who ask for the qoperator format get it.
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
        return bool(edit.attribute(layer.node, "group", 1) == 1)
    return layer.is_plain
