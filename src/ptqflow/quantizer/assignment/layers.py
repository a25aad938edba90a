"""Which precisions a weighted layer may take. Among those the solver chooses."""

import numpy as np

from ptqflow.backends.masks import NO_RANGE, lacks_range
from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Decision, Precision
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.graph.uncalibrated import why_uncalibrated


def preferred(
    layer: Layer, target: Target, options: QuantizeOptions, statistics: Statistics | None
) -> Decision:
    """The most integer precision that the mode asks for and the layer can take."""
    target.check_node(options)
    if options.mode == "float":
        return Decision("float", "its mode is float")
    bias = layer.bias()
    if not np.isfinite(layer.matrix()).all() or (bias is not None and not np.isfinite(bias).all()):
        return Decision("float", "its weights hold NaN or infinity")
    seen = [(statistics or {}).get(edit.name(value)) for value in (layer.input, layer.output)]
    if any(entry and entry.non_finite for entry in seen):
        return Decision("float", "NaN or infinity passes through it")
    if options.mode == "weights":
        whole = not options.block or layer.blocks(options.block)
        return Decision("weights", "its mode is weights" if whole else "8 bits: it fills no block")
    legal = target.layer_precisions(layer, options)
    if "integer" not in legal:
        return Decision("weights", f"no integer kernel for this {layer.node.op_type}")
    if options.mode == "dynamic":
        if "dynamic" not in legal:
            return Decision("weights", "a dynamic Conv is slow, and needs format qoperator")
        return Decision("dynamic", "quantize.mode is dynamic")
    if reason := why_uncalibrated(layer.input, *layer.node.outputs):
        if "dynamic" in legal and options.mode == "auto" and options.allows_dynamic:
            return Decision("dynamic", reason)
        return Decision("weights" if "weights" in legal else "float", reason)
    if lacks_range(seen[0]):
        return Decision("weights", NO_RANGE)
    return Decision("integer", "has an integer kernel")


def alternatives(
    layer: Layer, first: Precision, target: Target, node_settings: NodeSettings
) -> list[Precision]:
    """What may stand in for the preferred precision. Nothing does for one that the user chose."""
    options = node_settings.options(layer.node)
    is_free = options.mode in ("auto", "static") and not node_settings.is_fixed(layer.node)
    if not is_free or first not in ("integer", "dynamic", "weights"):
        return []
    legal = target.layer_precisions(layer, options)
    may_mix = options.mode == "auto" and options.allows_dynamic and not layer.is_conv
    return [p for p in legal[legal.index(first) + 1 :] if p != "dynamic" or may_mix]
