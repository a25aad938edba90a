"""Measure the channels of the tensors that could be rescaled."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ptqflow.calibration.rescaling import tokens
from ptqflow.core.statistics import ChannelStatistics
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.runtime.observe import accumulate, observe
from ptqflow.transforms.channel_groups import ChannelGroup

MAX_SAMPLES = 32


@dataclass(frozen=True)
class Seen:
    """One tensor as it is, and with its outlier tokens scaled down."""

    plain: ChannelStatistics
    per_token: ChannelStatistics
    usual_peaks: tuple[float, ...]

    def __add__(self, other: "Seen") -> "Seen":
        peaks = self.usual_peaks + other.usual_peaks
        return Seen(self.plain + other.plain, self.per_token + other.per_token, peaks)


Measured = dict[ir.Node, list[Seen]]


class Survey:
    """Of each consumer's and gate's input. Made by `read`, or as the guest of another pass."""

    def __init__(self, groups: list[ChannelGroup], samples: Samples) -> None:
        self.groups, self.samples = groups, samples.at_most(MAX_SAMPLES)
        self._sources = {
            node: (edit.name(edit.operand(node)), group.axis, tokens.can_scale(group))
            for group in groups
            for node in (*group.consumers, group.gate)
            if node is not None
        }
        self.tensors = [name for name, _, _ in self._sources.values()]
        self._halves: list[dict[object, Seen]] = [{}, {}]
        # Samples wait for their turn here, so that sums are taken in order.
        self._waiting: dict[int, dict[object, Seen]] = {}
        self._turn, self._lock = 0, threading.Lock()

    def read(self, model: ir.Model, providers: Sequence[str]) -> None:
        if self.tensors:
            list(observe(model, self.tensors, self.samples, self.keep, "Rescaling", providers))

    def keep(self, index: int, arrays: Arrays) -> None:
        summary: dict[object, Seen] = {}
        for source in set(self._sources.values()):
            name, axis, has_tokens = source
            plain = per_token = ChannelStatistics.of(arrays[name], axis)
            usual = 0.0
            if has_tokens:
                values, usual = tokens.scaled(arrays[name])
                per_token = ChannelStatistics.of(values, axis)
            summary[source] = Seen(plain, per_token, (usual,))
        with self._lock:
            self._waiting[index] = summary
            while self._turn in self._waiting:
                half, self._turn = self._turn % 2, self._turn + 1
                following = self._waiting.pop(self._turn - 1)
                self._halves[half] = accumulate([self._halves[half], following])

    def halves(self) -> Measured:
        """On the even and on the odd samples."""
        totals = [half or self._halves[0] for half in self._halves]
        return {node: [half[source] for half in totals] for node, source in self._sources.items()}
