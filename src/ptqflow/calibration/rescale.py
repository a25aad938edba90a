"""Exact rewrites that move range out of activations, before they are measured.

Cross-layer equalization and SmoothQuant both divide a tensor's channels by factors and multiply
the weights that read them. They differ only in where the division goes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.calibration import tokens
from ptqflow.calibration.channels import ChannelGroup, find_groups
from ptqflow.calibration.factors import Reader, choose_factors
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.numerics.statistics import ChannelStatistics
from ptqflow.runtime.observe import accumulate, observe

MOST_SAMPLES = 32
LEVELLING = "level tokens"
# The predicted gain in dB that a rewrite must bring, by what it costs in each run.
LEAST_GAIN_FOLDED, LEAST_GAIN_WITH_MUL, LEAST_GAIN_LEVELLED = 0.25, 1.0, 4.0


@dataclass(frozen=True)
class _Seen:
    """One tensor as it is, and with its loud tokens levelled."""

    plain: ChannelStatistics
    levelled: ChannelStatistics
    usual_peaks: tuple[float, ...]

    def __add__(self, other: "_Seen") -> "_Seen":
        peaks = self.usual_peaks + other.usual_peaks
        return _Seen(self.plain + other.plain, self.levelled + other.levelled, peaks)


def rescale(
    model: ir.Model, samples: Samples, options: CalibrateOptions, providers: Sequence[str]
) -> list[dict[str, Any]]:
    """Rewrite the model in place, and describe each rewrite."""
    groups = [group for group in find_groups(model.graph) if _mode(group, options) != "none"]
    if not groups:
        return []
    seen = _measure(model, groups, samples.at_most(MOST_SAMPLES), providers)
    editor, opset = edit.Editor(model), model.opset_imports[""]
    return [entry for group in groups for entry in _rewrite(editor, group, seen, options, opset)]


def replay(model: ir.Model, rescales: list[dict[str, Any]]) -> None:
    """Make the described rewrites again, in place. Those that do not fit the model are left out."""
    groups = {tuple(map(edit.name, group.readers)): group for group in find_groups(model.graph)}
    editor = edit.Editor(model)
    for entry in rescales:
        group = groups.get(tuple(entry["layers"]))
        if group and (entry["technique"] == LEVELLING or len(entry["factors"]) == group.channels):
            _apply(editor, group, entry, model.opset_imports[""])


def _mode(group: ChannelGroup, options: CalibrateOptions) -> str:
    return options.equalize if group.makers else options.smooth


def _measure(
    model: ir.Model, groups: list[ChannelGroup], samples: Samples, providers: Sequence[str]
) -> dict[ir.Node, list[_Seen]]:
    """Each reader's input, on the even and on the odd samples."""
    sources = {
        node: (edit.name(edit.operand(node)), group.axis, tokens.can_level(group))
        for group in groups
        for node in group.readers
    }

    def summarize(index: int, arrays: Arrays) -> dict[tuple[object, int], _Seen]:
        summary: dict[tuple[object, int], _Seen] = {}
        for source in set(sources.values()):
            name, axis, levelling = source
            plain = levelled = ChannelStatistics.of(arrays[name], axis)
            usual = 0.0
            if levelling:
                quiet, usual = tokens.levelled(arrays[name])
                levelled = ChannelStatistics.of(quiet, axis)
            summary[source, index % 2] = _Seen(plain, levelled, (usual,))
        return summary

    tensors = [name for name, _, _ in sources.values()]
    totals = accumulate(observe(model, tensors, samples, summarize, "Rescaling", providers))
    return {
        node: [totals[s, half % len(samples)] for half in (0, 1)] for node, s in sources.items()
    }


def _rewrite(
    editor: edit.Editor,
    group: ChannelGroup,
    seen: dict[ir.Node, list[_Seen]],
    options: CalibrateOptions,
    opset: int,
) -> list[dict[str, Any]]:
    layers = [Layer.required(node) for node in group.readers]
    plain = [Reader(layer, [half.plain for half in seen[layer.node]]) for layer in layers]
    levelled = plain
    if tokens.can_level(group):
        levelled = [Reader(layer, [half.levelled for half in seen[layer.node]]) for layer in layers]
    signals = [reader.signal for reader in levelled]
    if not all(0 < reader.signal < math.inf for reader in (*plain, *levelled)):
        return []
    choice, report = choose_factors(group, plain, signals, options), []

    def apply(technique: str, rule: str, gain: float, factors: list[float]) -> None:
        entry = {"technique": technique, "layers": [layer.name for layer in layers], "rule": rule}
        effect = {"folded": group.folds, "predicted_gain_db": round(gain, 2), "factors": factors}
        report.append(entry | effect)
        _apply(editor, group, report[-1], opset)

    peaks = [peak for half in seen[layers[0].node] for peak in half.usual_peaks]
    if levelled is not plain and all(peaks):
        quiet = choose_factors(group, levelled, signals, options)
        gain = _gain_db(
            min(choice.noise, choice.noise_before), min(quiet.noise, quiet.noise_before)
        )
        if gain >= LEAST_GAIN_LEVELLED:
            apply(LEVELLING, "median peak", gain, [sum(peaks) / len(peaks)])
            choice = quiet
    gain = _gain_db(choice.noise_before, choice.noise)
    least = LEAST_GAIN_FOLDED if group.folds else LEAST_GAIN_WITH_MUL
    if _mode(group, options) != "auto" or gain >= least:
        apply("equalize" if group.makers else "smooth", choice.rule, gain, choice.factors.tolist())
    return report


def _apply(editor: edit.Editor, group: ChannelGroup, entry: dict[str, Any], opset: int) -> None:
    if entry["technique"] == LEVELLING:
        tokens.level(editor, group, entry["factors"][0], opset)
    else:
        group.divide(editor, np.array(entry["factors"]))


def _gain_db(before: float, after: float) -> float:
    return 10 * math.log10(before / after) if before and after else 0.0
