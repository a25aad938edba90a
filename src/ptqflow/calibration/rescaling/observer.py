"""Measure per-channel statistics of the tensors that could be rescaled."""

import threading
from dataclasses import dataclass

import onnx_ir as ir

from ptqflow.calibration.rescaling import per_token
from ptqflow.core.statistics import ChannelStatistics
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.runtime.observe import accumulate
from ptqflow.transforms.channel_groups import ChannelGroup

# Per-channel statistics usually cost an extra pass over the data, so only 32 samples are used.
MAX_SAMPLES = 32
# A channel that squeeze-and-excitation weighs fires rarely. In MobileNetV3's last block, some reach
# over ten times as far on 128 samples as on 32, and would then set the range of the whole tensor.
MAX_SAMPLES_IF_EXCITED = 128

# A tensor's name, its channel axis, and whether per-token scaling can apply to it.
Source = tuple[str, int, bool]


@dataclass(frozen=True)
class InputStatistics:
    """A tensor's per-channel statistics, without and with per-token scaling."""

    plain: ChannelStatistics
    per_token: ChannelStatistics
    # For each batch, the median over its tokens of max|x|, or 0 if per-token scaling cannot apply.
    median_peaks: tuple[float, ...]

    def __add__(self, other: "InputStatistics") -> "InputStatistics":
        peaks = self.median_peaks + other.median_peaks
        return InputStatistics(self.plain + other.plain, self.per_token + other.per_token, peaks)


# By node: the statistics of its input on the even batches, and on the odd ones. A tensor that
# squeeze-and-excitation weighs is a key itself.
Halves = dict[ir.Node | ir.Value, list[InputStatistics]]


class ChannelObserver:
    """An `Observer` of the inputs of the layers to rescale, and of any SiLU or hard-swish."""

    def __init__(self, groups: list[ChannelGroup], samples: Samples) -> None:
        is_excited = any(group.excited for group in groups)
        self.groups = groups
        self.samples = samples.at_most(MAX_SAMPLES_IF_EXCITED if is_excited else MAX_SAMPLES)
        self._sources: dict[ir.Node | ir.Value, Source] = {
            node: (edit.name(edit.operand(node)), group.axis, per_token.can_scale(group))
            for group in groups
            for node in (*group.consumers, group.gate)
            if node is not None
        }
        self._sources |= {
            group.excited: (edit.name(group.excited), group.axis, False)
            for group in groups
            if group.excited
        }
        self.tensors = [name for name, _, _ in self._sources.values()]
        self._totals: list[dict[Source, InputStatistics]] = [{}, {}]
        # Batches that finish early wait here. Summing in order keeps the totals reproducible.
        self._waiting: dict[int, dict[Source, InputStatistics]] = {}
        self._next_index, self._lock = 0, threading.Lock()

    def record(self, index: int, arrays: Arrays) -> None:
        batch = {}
        for source in set(self._sources.values()):
            name, axis, has_tokens = source
            plain = scaled = ChannelStatistics.of(arrays[name], axis)
            median_peak = 0.0
            if has_tokens:
                values, median_peak = per_token.scale_tokens(arrays[name])
                scaled = ChannelStatistics.of(values, axis)
            batch[source] = InputStatistics(plain, scaled, (median_peak,))
        with self._lock:
            self._waiting[index] = batch
            while self._next_index in self._waiting:
                half, batch = self._next_index % 2, self._waiting.pop(self._next_index)
                self._totals[half] = accumulate([self._totals[half], batch])
                self._next_index += 1

    def halves(self) -> Halves:
        # A single batch serves as both halves.
        totals = [half or self._totals[0] for half in self._totals]
        return {node: [half[source] for half in totals] for node, source in self._sources.items()}
