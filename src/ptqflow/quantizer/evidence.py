"""Check that enough samples exercise a model, a branch or an optional input to calibrate it."""

import logging

import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.checks import FEW_SAMPLES
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.feeding import TOKENS
from ptqflow.graph.subgraphs import subgraphs_of
from ptqflow.graph.uncalibrated import mark_uncalibrated, why_uncalibrated
from ptqflow.runtime.observe import observe
from ptqflow.utils.errors import listing

log = logging.getLogger(__name__)


def count_different(samples: Samples) -> int:
    """Count distinct samples. Duplicates count once, and so do all loop iterations of a sample."""
    return min(len(samples), len(set(samples.names)), len(set(samples.digests)))


def min_samples(samples: Samples) -> int:
    """Return how many samples must exercise a part of the model to calibrate it.

    That is FEW_SAMPLES, as for a whole model, or over half of the samples if that is fewer.
    """
    total = count_different(samples)
    if samples.longest_sequence:
        # All the decoding steps of one text count as one sample.
        later_steps = sum(bool(b.frame and b.frame.number and TOKENS in b.feed) for b in samples)
        total = min(total, len(samples) - later_steps)
    return min(FEW_SAMPLES, total // 2 + 1)


def options_for(options: QuantizeOptions, samples: Samples, target: Target) -> QuantizeOptions:
    """Avoid static ranges if there is only one sample: they would clip other inputs unnoticed."""
    may_choose = options.mode == "auto" and "dynamic" in target.capabilities.modes
    if not may_choose or len(set(samples.digests)) > 1:
        return options
    log.warning("One sample gives no static ranges, so the model may be slower. Give more.")
    return options.without_ranges("dynamic" if options.allows_dynamic else "weights")


def mark_unseen_inputs(model: ir.Model, samples: Samples) -> None:
    """Mark as uncalibrated the tensors that depend on an optional input that few samples feed."""
    optional = [value for value in model.graph.inputs if value.is_initializer() and value.uses()]
    if not optional or why_uncalibrated(*optional):
        return
    needed, shapes = min_samples(samples), samples.shapes
    if unseen := [v for v in optional if sum(v.name in fed for fed in shapes) < needed]:
        causes = {v: f"{v.name}, an optional input that the samples leave out" for v in unseen}
        mark_uncalibrated(model.graph, causes)
        log.warning(
            "Few or no samples give the optional inputs %s, so the layers that depend on them "
            "get no static ranges, and may be slower. Give them in the data, or set model.pin.",
            listing(map(edit.name, unseen), 3),
        )


def mark_rare_branches(model: ir.Model, samples: Samples, needed: int) -> None:
    """Mark an If's outputs as uncalibrated if one branch is too rare for its range to be known."""
    nodes = [
        node
        for node in dict.fromkeys(subgraph.node for subgraph in subgraphs_of(model.graph))
        if node.op_type == "If" and any(value.uses() for value in node.outputs)
    ]
    if not nodes:
        return
    conditions = [edit.name(edit.operand(node)) for node in nodes]
    runs = list(observe(model, conditions, samples, lambda _, arrays: arrays, "Tracing"))
    causes: dict[ir.Value, str] = {}
    for node, condition in zip(nodes, conditions, strict=True):
        taken = [bool(run[condition].item()) for run in runs]
        sides = ([n for n, took in enumerate(taken) if took == side] for side in (True, False))
        if any(count_different(samples.select(side)) < needed for side in sides):
            cause = f"{node.name}, an If with a branch that few or no samples take"
            causes |= dict.fromkeys(node.outputs, cause)
    mark_uncalibrated(model.graph, causes)
