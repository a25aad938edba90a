"""Exact rewrites that move range out of activations, before they are measured.

Cross-layer equalization and SmoothQuant both divide a tensor's channels by factors and multiply
the weights that read them. They differ only in where the division goes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.numerics.statistics import ChannelStatistics
from ptqflow.rescaling import gated, tokens
from ptqflow.rescaling.channels import ChannelGroup, find_groups
from ptqflow.rescaling.factors import Choice, Consumer, choose_factors, equal_weight_ranges
from ptqflow.rescaling.options import RescaleOptions
from ptqflow.rescaling.proposals import Proposal
from ptqflow.rescaling.v1.rewrite import PER_TOKEN, Entry, apply, apply_all
from ptqflow.runtime.observe import accumulate, observe

MOST_SAMPLES = 32
# A quarter of a dB. A smaller predicted gain is within the error of the prediction.
LEAST_GAIN = 1.06


@dataclass(frozen=True)
class _Seen:
    """One tensor as it is, and with its outlier tokens scaled down."""

    plain: ChannelStatistics
    per_token: ChannelStatistics
    usual_peaks: tuple[float, ...]

    def __add__(self, other: "_Seen") -> "_Seen":
        peaks = self.usual_peaks + other.usual_peaks
        return _Seen(self.plain + other.plain, self.per_token + other.per_token, peaks)


Measured = dict[ir.Node, list[_Seen]]


def rescale(
    model: ir.Model, samples: Samples, options: RescaleOptions, providers: Sequence[str]
) -> tuple[list[Entry], list[Proposal]]:
    """Make in place the rescales that add no node or that the user asks for, and propose others."""
    groups = [group for group in find_groups(model.graph) if _mode(group, options) != "none"]
    if not groups:
        return [], []
    seen = _measure(model, groups, samples.at_most(MOST_SAMPLES), providers)
    editor, made, proposals = edit.Editor(model), [], []
    for group in groups:
        variants = _variants(group, seen, options)
        is_asked = _mode(group, options) != "auto"
        if not (is_asked or group.folds):
            proposals += [variant for variant in variants if variant.gain >= LEAST_GAIN]
        elif variants and (is_asked or variants[0].gain >= LEAST_GAIN):
            apply(editor, group, entry := variants[0].entries[0], model.opset_imports[""])
            made.append(entry)
    if options.equalize == "auto":
        proposals += _for_per_tensor_weights(model.clone())
    return made, proposals


def changed_tensors(graph: ir.Graph, entries: list[Entry]) -> set[str]:
    """Those that keep their names through these rescales, but not their values."""
    named, changed = {tuple(entry["layers"]) for entry in entries}, list[ir.Value]()
    for group in find_groups(graph):
        if tuple(map(edit.name, group.consumers)) in named:
            producers = list(map(Layer.required, group.producers))
            changed += [*group.tensors, *(producer.output for producer in producers)]
            changed += [node.outputs[0] for node in (*group.producers, *group.consumers)]
    return set(map(edit.name, changed))


def replay(model: ir.Model, rescales: list[Entry]) -> None:
    """Make the described rewrites again, in place. Those that do not fit the model are left out."""
    apply_all(model, find_groups(model.graph), rescales)


def _mode(group: ChannelGroup, options: RescaleOptions) -> str:
    if group.gate is not None and options.equalize == "weights":
        return "none"
    return options.equalize if group.producers else options.smooth


def _measure(
    model: ir.Model, groups: list[ChannelGroup], samples: Samples, providers: Sequence[str]
) -> Measured:
    """Each consumer's and gate's input, on the even and on the odd samples."""
    sources = {
        node: (edit.name(edit.operand(node)), group.axis, tokens.can_scale(group))
        for group in groups
        for node in (*group.consumers, group.gate)
        if node is not None
    }

    def summarize(index: int, arrays: Arrays) -> dict[tuple[object, int], _Seen]:
        summary: dict[tuple[object, int], _Seen] = {}
        for source in set(sources.values()):
            name, axis, has_tokens = source
            plain = per_token = ChannelStatistics.of(arrays[name], axis)
            usual = 0.0
            if has_tokens:
                values, usual = tokens.scaled(arrays[name])
                per_token = ChannelStatistics.of(values, axis)
            summary[source, index % 2] = _Seen(plain, per_token, (usual,))
        return summary

    tensors = [name for name, _, _ in sources.values()]
    totals = accumulate(observe(model, tensors, samples, summarize, "Rescaling", providers))
    return {
        node: [totals[s, half % len(samples)] for half in (0, 1)] for node, s in sources.items()
    }


def _variants(group: ChannelGroup, seen: Measured, options: RescaleOptions) -> list[Proposal]:
    """The plain rescale of a group first, and then those with a scale for each token."""
    plain = per_token = _consumers(group, seen)
    if tokens.can_scale(group):
        per_token = _consumers(group, seen, per_token=True)
    if not _carry_signal([*plain, *per_token]):
        return []
    signals, technique = [r.signal for r in per_token], "equalize" if group.producers else "smooth"
    if group.gate is None:
        choice = choose_factors(group, plain, signals, options)
    else:
        choice = gated.choose_gated_factors(plain, [half.plain for half in seen[group.gate]])
    variants = [Proposal([_entry(group, technique, choice)], choice.gain)]
    peaks = [peak for half in seen[group.consumers[0]] for peak in half.usual_peaks]
    if per_token is not plain and all(peaks):
        on_top, usual = choose_factors(group, per_token, signals, options), sum(peaks) / len(peaks)
        scaling = Choice("median peak", np.array([usual]), choice.noise_before, on_top.noise_before)
        entries = [_entry(group, PER_TOKEN, scaling), _entry(group, technique, on_top)]
        variants.append(Proposal(entries[:1], scaling.gain))
        variants.append(Proposal(entries, scaling.gain * on_top.gain))
    return variants


def _for_per_tensor_weights(model: ir.Model) -> list[Proposal]:
    """Equal weight ranges on top of what was done, which assumed a scale for each channel."""
    editor, entries = edit.Editor(model), []
    for group in find_groups(model.graph):
        if (
            group.producers
            and group.folds
            and np.isfinite(factors := equal_weight_ranges(group)).all()
        ):
            entries.append(_entry(group, "equalize", Choice("weight ranges", factors, 0, 0)))
            apply(editor, group, entries[-1], model.opset_imports[""])
    return [Proposal(entries, 1.0, for_per_tensor_weights=True)] if entries else []


def _consumers(group: ChannelGroup, seen: Measured, per_token: bool = False) -> list[Consumer]:
    return [
        Consumer(Layer.required(node), [h.per_token if per_token else h.plain for h in seen[node]])
        for node in group.consumers
    ]


def _carry_signal(consumers: list[Consumer]) -> bool:
    return all(0 < consumer.signal < math.inf for consumer in consumers)


def _entry(group: ChannelGroup, technique: str, choice: Choice) -> Entry:
    return {
        "technique": technique,
        "layers": list(map(edit.name, group.consumers)),
        "rule": choice.rule,
        "folded": group.folds,
        "predicted_gain_db": round(10 * math.log10(choice.gain), 2),
        "factors": choice.factors.tolist(),
    }
