"""Choose the exact rewrites that speed up a model's float nodes, and predict what they save."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from ptqflow.backends.ort.attention import find_attention
from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Rewrite
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.costs.solver import MIN_TIMED_NS
from ptqflow.quantizer.costs.timing import Timing

# The share of attention's time that the fused kernel saves. From 48 to 1,500 tokens, 5 to 15% were
# measured on a CPU with AVX2, and 25% at 1,500 tokens on one with AVX-512.
FUSED_SAVING = 1 / 8
# Only ONNX Runtime has the fused kernels, so each is used only if it saves this share of the time.
MIN_FUSED_GAIN = 0.05


class Rewrites(NamedTuple):
    names: tuple[Rewrite, ...] = ()
    # The time of the nodes that trimming removes. It is saved in every runtime.
    trimmed: float = 0.0
    # The time that fusing saves, in a release of ONNX Runtime that has FlashAttention.
    fused: float = 0.0


def choose_rewrites(
    graph: ir.Graph, target: Target, options: QuantizeOptions, timing: Timing
) -> Rewrites:
    def time_of(nodes: Iterable[ir.Node]) -> float:
        return sum(timing.node(node, False) for node in nodes)

    if not target.capabilities.rewrites_floats or target.float_dtype(options) != "float32":
        return Rewrites()
    names: tuple[Rewrite, ...] = ("trim attention",)
    # Separating is done with Sum nodes, which WebGPU would send back to the CPU.
    if not (target.capabilities.has_gpu and options.mode == "weights"):
        names = ("separate norms", "separate pools", *names)
    blocks = find_attention(graph)
    trimmed = sum(time_of(b.zero_masks) + time_of(b.guard) * (not b.needs_guard) for b in blocks)
    kernels = sum(time_of([b.scores, b.softmax, b.product]) for b in blocks if b.can_fuse)
    # The precisions are not chosen yet, so count every layer as integer.
    layers = layers_of(graph)
    total = kernels + sum(timing.layer(layer, "integer") for layer in layers)
    may_fuse, min_gain = options.mode == "auto" and total > MIN_TIMED_NS, MIN_FUSED_GAIN * total
    # This saving is left out of the prediction, since only the layers that stay integer make it.
    if may_fuse and sum(map(timing.bias_add, layers)) > min_gain:
        names = (*names, "fuse biases")
    if may_fuse and FUSED_SAVING * kernels > min_gain + MIN_TIMED_NS:
        return Rewrites((*names, "fuse attention"), trimmed, FUSED_SAVING * kernels)
    return Rewrites(names, trimmed)
