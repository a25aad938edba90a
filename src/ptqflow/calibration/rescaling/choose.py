"""Decide on a rescale for each group: apply it, propose it, or skip it.

A group is a set of tensors that must share their per-channel factors, and the layers around them.
A rescale that folds into existing weights is free, so calibration applies it. One that adds nodes
costs time, which depends on the target, so calibration only proposes it to the quantizer.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.options import RescaleOptions
from ptqflow.calibration.rescaling import per_token
from ptqflow.calibration.rescaling.equalization import choose_gated_factors, equal_weight_ranges
from ptqflow.calibration.rescaling.excitation import choose_excited_factors
from ptqflow.calibration.rescaling.noise import Choice, Consumer
from ptqflow.calibration.rescaling.observer import ChannelObserver, Halves, InputStatistics
from ptqflow.calibration.rescaling.smoothquant import choose_factors
from ptqflow.core.statistics import ChannelStatistics
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.transforms.channel_groups import ChannelGroup, find_groups
from ptqflow.transforms.rescale import EXCITATION, PER_TOKEN, Rescale, apply

# The smallest `Proposal.gain` worth a rescale (0.25 dB). Less could be prediction error.
MIN_GAIN = 1.06


class Proposal(NamedTuple):
    # Rescales to apply together. They span several groups only if `for_per_tensor_weights`.
    entries: list[Rescale]
    # Noise before / noise after, as predicted for the inputs and weights of the rescaled layers.
    gain: float
    for_per_tensor_weights: bool = False


def groups_to_rescale(graph: ir.Graph, options: RescaleOptions) -> list[ChannelGroup]:
    return [group for group in find_groups(graph) if _mode(group, options) != "none"]


def is_proposed(group: ChannelGroup, options: RescaleOptions) -> bool:
    """Whether the quantizer decides: the rescale adds nodes, and the user has not forced it."""
    return _mode(group, options) == "auto" and not group.folds


def rescale(
    model: ir.Model, channels: ChannelObserver, options: RescaleOptions
) -> tuple[list[Rescale], list[Proposal]]:
    """Change `model` in place. Returns the applied rescales and the proposed ones."""
    halves, editor, applied, proposals = channels.halves(), edit.Editor(model), [], []
    for group in channels.groups:
        variants = _variants(group, halves, options)
        is_forced = _mode(group, options) != "auto"
        is_worth = variants and (is_forced or variants[0].gain >= MIN_GAIN)
        entry = variants[0].entries[0] if is_worth and not is_proposed(group, options) else None
        offered = variants if is_proposed(group, options) else []
        if variants and group.excitation and not is_forced:
            offered.append(_for_excitation(group, halves, options, entry))
        proposals += [variant for variant in offered if variant.gain >= MIN_GAIN]
        if entry:
            applied.append(entry)
            apply(editor, group, applied[-1], model.opset_imports[""])
    if options.equalize == "auto":
        proposals += _for_per_tensor_weights(model.clone())
    return applied, proposals


def changed_tensors(graph: ir.Graph, entries: list[Rescale]) -> set[str]:
    """The tensors that keep their names under these rescales, but change their values."""
    rescaled, changed = {tuple(entry["layers"]) for entry in entries}, list[ir.Value]()
    for group in find_groups(graph):
        if tuple(map(edit.name, group.consumers)) in rescaled:
            changed += [*group.tensors, *(Layer.required(node).output for node in group.producers)]
            changed += [node.outputs[0] for node in (*group.producers, *group.consumers)]
    return set(map(edit.name, changed))


def _mode(group: ChannelGroup, options: RescaleOptions) -> str:
    """Return the setting `equalize` if layers produce the group's tensors, and else `smooth`."""
    if group.gate is not None and options.equalize == "weights":
        return "none"
    return options.equalize if group.producers else options.smooth


def _variants(group: ChannelGroup, halves: Halves, options: RescaleOptions) -> list[Proposal]:
    """Up to three candidates: the per-channel rescale, per-token scaling, and both together."""
    layers = [(Layer.required(node), halves[node]) for node in group.consumers]
    plain = scaled = [Consumer(layer, [h.plain for h in inputs]) for layer, inputs in layers]
    if per_token.can_scale(group):
        scaled = [Consumer(layer, [h.per_token for h in inputs]) for layer, inputs in layers]
    if not all(0 < consumer.signal < math.inf for consumer in (*plain, *scaled)):
        return []
    # Take the signal power after per-token scaling. Before it, a few outlier tokens dominate the
    # power, and the noise in all other tokens would look negligible.
    signals = [consumer.signal for consumer in scaled]
    technique = "equalize" if group.producers else "smooth"
    if group.gate is None:
        choice = choose_factors(group, plain, signals, options)
    else:
        x = [half.plain for half in halves[group.gate]]
        choice = choose_gated_factors(
            plain, x, _whole(halves[group.excited]) if group.excited else None
        )
    variants = [Proposal([_entry(group, technique, choice)], choice.gain)]
    peaks = [peak for half in halves[group.consumers[0]] for peak in half.median_peaks]
    if scaled is not plain and all(peaks):
        on_top = choose_factors(group, scaled, signals, options)
        usual_peak = np.array([sum(peaks) / len(peaks)])
        scaling = Choice("median peak", usual_peak, choice.noise_before, on_top.noise_before)
        entries = [_entry(group, PER_TOKEN, scaling), _entry(group, technique, on_top)]
        # After a Relu or GELU no outlier is negative, which saves a pass over the tensor.
        entries[0]["positive_peaks"] = bool(plain[0].whole.minimum.min() >= -usual_peak[0])
        variants.append(Proposal(entries[:1], scaling.gain))
        variants.append(Proposal(entries, scaling.gain * on_top.gain))
    return variants


def _for_excitation(
    group: ChannelGroup, halves: Halves, options: RescaleOptions, applied: Rescale | None
) -> Proposal:
    """Propose separate factors around squeeze-and-excitation, on top of the `applied` ones."""
    assert group.excitation and group.excited
    nodes = group.excitation.successors()
    weighed = [Consumer(Layer.required(n), [half.plain for half in halves[n]]) for n in nodes]
    after = choose_factors(group, weighed, [consumer.signal for consumer in weighed], options)
    y, x = _whole(halves[group.excited]), _whole(halves[group.gate]) if group.gate else None
    start = np.array(applied["factors"]) if applied else np.ones(group.channels)
    first = choose_excited_factors(weighed, after, y, x, start)
    second = after._replace(factors=after.factors / (first.factors * start))
    return Proposal(
        [_entry(group, "equalize", first), _entry(group, EXCITATION, second)], first.gain
    )


def _whole(halves: list[InputStatistics]) -> ChannelStatistics:
    return halves[0].plain + halves[1].plain


def _for_per_tensor_weights(model: ir.Model) -> list[Proposal]:
    """Propose equalizing the weights' ranges too, for use if weights get per-tensor scales."""
    editor, entries = edit.Editor(model), []
    for group in find_groups(model.graph):
        if group.producers and group.folds:
            factors = equal_weight_ranges(group)
            if np.isfinite(factors).all():
                entries.append(_entry(group, "equalize", Choice("weight ranges", factors, 0, 0)))
                apply(editor, group, entries[-1], model.opset_imports[""])
    return [Proposal(entries, 1.0, for_per_tensor_weights=True)] if entries else []


def _entry(group: ChannelGroup, technique: str, choice: Choice) -> Rescale:
    return {
        "technique": technique,
        "layers": list(map(edit.name, group.consumers)),
        "rule": choice.rule,
        "folded": group.folds,
        "predicted_gain_db": round(10 * math.log10(choice.gain), 2),
        "factors": choice.factors.tolist(),
    }
