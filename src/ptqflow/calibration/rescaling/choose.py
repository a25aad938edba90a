"""Exact rewrites that move range out of activations, before they are measured.

Cross-layer equalization and SmoothQuant both divide a tensor's channels by factors and multiply
the weights that read them. They differ only in where the division goes.
"""

import math

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.options import RescaleOptions
from ptqflow.calibration.rescaling import gated, tokens
from ptqflow.calibration.rescaling.factors import (
    Choice,
    Consumer,
    choose_factors,
    equal_weight_ranges,
)
from ptqflow.calibration.rescaling.proposals import Proposal
from ptqflow.calibration.rescaling.survey import Measured, Survey
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.transforms.channel_groups import ChannelGroup, find_groups
from ptqflow.transforms.rescale import PER_TOKEN, Entry, apply, apply_all

# A quarter of a dB. A smaller predicted gain is within the error of the prediction.
MIN_GAIN = 1.06


def groups_to_rescale(graph: ir.Graph, options: RescaleOptions) -> list[ChannelGroup]:
    return [group for group in find_groups(graph) if _mode(group, options) != "none"]


def is_proposed(group: ChannelGroup, options: RescaleOptions) -> bool:
    """Whether its rescale adds nodes that nobody asked for, and so is left to the solver."""
    return _mode(group, options) == "auto" and not group.folds


def rescale(
    model: ir.Model, survey: Survey, options: RescaleOptions
) -> tuple[list[Entry], list[Proposal]]:
    """Make in place the rescales that add no node or that the user asks for, and propose others."""
    if not survey.groups:
        return [], []
    seen = survey.halves()
    editor, made, proposals = edit.Editor(model), [], []
    for group in survey.groups:
        variants = _variants(group, seen, options)
        is_asked = _mode(group, options) != "auto"
        if is_proposed(group, options):
            proposals += [variant for variant in variants if variant.gain >= MIN_GAIN]
        elif variants and (is_asked or variants[0].gain >= MIN_GAIN):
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
