"""Exact rewrites that move range out of activations, before they are measured.

Cross-layer equalization and SmoothQuant both divide a tensor's channels by factors and multiply
the weights that read them. They differ only in where the division goes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ptqflow.calibration import gated, tokens
from ptqflow.calibration.channels import ChannelGroup, find_groups
from ptqflow.calibration.factors import Choice, Reader, choose_factors
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.v1.rewrite import LEVELLING, Entry, apply, apply_all
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.numerics.statistics import ChannelStatistics
from ptqflow.runtime.observe import accumulate, observe

MOST_SAMPLES = 32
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


Measured = dict[ir.Node, list[_Seen]]


def rescale(
    model: ir.Model, samples: Samples, options: CalibrateOptions, providers: Sequence[str]
) -> list[Entry]:
    """Rewrite the model in place, and describe each rewrite."""
    groups = [group for group in find_groups(model.graph) if _mode(group, options) != "none"]
    if not groups:
        return []
    seen = _measure(model, groups, samples.at_most(MOST_SAMPLES), providers)
    editor, opset = edit.Editor(model), model.opset_imports[""]
    shares = gated.time_shares(model, samples, providers) if any(g.gate for g in groups) else {}
    report = []
    for group in groups:
        if group.gate is None:
            entries = _choose(group, seen, options)
        else:
            entries = _choose_gated(group, seen[group.gate], seen, shares[group.makers[0]])
        for entry in entries:
            apply(editor, group, entry, opset)
        report += entries
    return report


def replay(model: ir.Model, rescales: list[Entry]) -> None:
    """Make the described rewrites again, in place. Those that do not fit the model are left out."""
    apply_all(model, find_groups(model.graph), rescales)


def _mode(group: ChannelGroup, options: CalibrateOptions) -> str:
    if group.gate is not None and options.equalize == "weights":
        return "none"
    return options.equalize if group.makers else options.smooth


def _measure(
    model: ir.Model, groups: list[ChannelGroup], samples: Samples, providers: Sequence[str]
) -> Measured:
    """Each reader's and gate's input, on the even and on the odd samples."""
    sources = {
        node: (edit.name(edit.operand(node)), group.axis, tokens.can_level(group))
        for group in groups
        for node in (*group.readers, group.gate)
        if node is not None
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


def _choose(group: ChannelGroup, seen: Measured, options: CalibrateOptions) -> list[Entry]:
    plain = levelled = _readers(group, seen)
    if tokens.can_level(group):
        levelled = _readers(group, seen, levelled=True)
    if not _carry_signal([*plain, *levelled]):
        return []
    signals = [reader.signal for reader in levelled]
    choice, entries = choose_factors(group, plain, signals, options), []
    peaks = [peak for half in seen[group.readers[0]] for peak in half.usual_peaks]
    if levelled is not plain and all(peaks):
        quiet = choose_factors(group, levelled, signals, options)
        before, after = (min(c.noise, c.noise_before) for c in (choice, quiet))
        levelling = Choice("median peak", np.array([sum(peaks) / len(peaks)]), before, after)
        if levelling.gain_db >= LEAST_GAIN_LEVELLED:
            entries.append(_entry(group, LEVELLING, levelling))
            choice = quiet
    least = LEAST_GAIN_FOLDED if group.folds else LEAST_GAIN_WITH_MUL
    if _mode(group, options) != "auto" or choice.gain_db >= least:
        entries.append(_entry(group, "equalize" if group.makers else "smooth", choice))
    return entries


def _choose_gated(
    group: ChannelGroup, x: list[_Seen], seen: Measured, time_share: float
) -> list[Entry]:
    readers = _readers(group, seen)
    if not _carry_signal(readers):
        return []
    choice = gated.choose_gated_factors(readers, [half.plain for half in x])
    return [_entry(group, "equalize", choice)] if gated.is_worth_a_mul(choice, time_share) else []


def _readers(group: ChannelGroup, seen: Measured, levelled: bool = False) -> list[Reader]:
    return [
        Reader(Layer.required(node), [h.levelled if levelled else h.plain for h in seen[node]])
        for node in group.readers
    ]


def _carry_signal(readers: list[Reader]) -> bool:
    return all(0 < reader.signal < math.inf for reader in readers)


def _entry(group: ChannelGroup, technique: str, choice: Choice) -> Entry:
    return {
        "technique": technique,
        "layers": list(map(edit.name, group.readers)),
        "rule": choice.rule,
        "folded": group.folds,
        "predicted_gain_db": round(choice.gain_db, 2),
        "factors": choice.factors.tolist(),
    }
