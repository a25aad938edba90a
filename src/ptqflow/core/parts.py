"""Split a model's output into parts of different magnitude, such as boxes and scores.

One SQNR for the whole output would hide errors in scores near 1 behind coordinates near 600. An
element's origin is the tensor that it was concatenated from, together with its group of channels.
Origins of similar magnitude form a part, and each part's error is relative to that part's power.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# Magnitudes this far apart make separate parts: under one scale, the smaller would lose two bits.
PART_GAP = 4.0
# Channels of one tensor are more likely to be of one kind, so splitting them takes a wider gap.
CHANNEL_GAP = PART_GAP**2
# The quietest group needs this share of the channels. A few quiet ones may just be unused.
MIN_QUIET_SHARE = 1 / 8
# An axis is split only if each channel has this many values, since fewer may be small by chance.
MIN_VALUES = 4
# A channel under this fraction of the largest is dead, and starts no group.
DEAD = 1e-6
# Values at or under this are ignored: a mask such as -1e4 would count as a huge, error-free signal.
MASK = -9e3


class Origins:
    """Where each element of each output comes from: a tensor, and a group of channels."""

    def __init__(self, traced: Mapping[str, list[str]], runs: Sequence[Mapping[str, Any]]) -> None:
        """`traced` names each output's source tensors. `runs` has a few float runs' outputs."""
        self.names = dict(traced)
        # By output: the channel axis, and each channel's group.
        self._channels: dict[str, tuple[int, np.ndarray]] = {}
        for name in runs[0] if runs else ():
            if grouping := _channel_grouping([run[name] for run in runs if name in run]):
                self._channels[name] = axis, groups = grouping
                firsts = np.unique(groups, return_index=True)[1]
                pairs = itertools.product(traced.get(name, [name]), firsts)
                self.names[name] = [f"{t}, like index {n} of axis {axis}" for t, n in pairs]

    def of(self, name: str, output: np.ndarray, traced: np.ndarray | None) -> np.ndarray | None:
        """Each element's origin, as an index into `names[name]`. `traced` has its source tensor."""
        if name not in self._channels:
            return traced
        axis, groups = self._channels[name]
        if output.shape[axis : axis + 1] != groups.shape:
            return np.zeros(output.shape, np.int64)
        groups = groups.reshape(-1, *[1] * (output.ndim - axis - 1))
        tensors = 0 if traced is None else traced.astype(np.int64)
        return np.broadcast_to(tensors * (groups.max() + 1) + groups, output.shape)

    def count(self, name: str) -> int:
        return len(self.names.get(name, [name]))


def _channel_grouping(outputs: list[np.ndarray]) -> tuple[int, np.ndarray] | None:
    """The shortest fixed-length axis whose channels form several groups, and those groups."""
    arrays = [np.where(np.isfinite(a) & (a > MASK), a, 0) for a in outputs if a.dtype.kind == "f"]
    are_probabilities = all(((a >= 0) & (a <= 1)).all() for a in arrays)
    if are_probabilities or len({array.ndim for array in arrays}) > 1:
        return None
    shape, values = arrays[0].shape, sum(array.size for array in arrays)
    for axis in sorted(range(len(shape)), key=shape.__getitem__):
        is_fixed = all(array.shape[axis] == shape[axis] for array in arrays)
        if is_fixed and 1 < shape[axis] <= values / MIN_VALUES:
            others = tuple(other for other in range(len(shape)) if other != axis)
            peaks = np.max([np.abs(array).max(others, initial=0) for array in arrays], 0)
            groups = group_by_size(peaks.astype(np.float64), CHANNEL_GAP)
            while groups.any() and np.mean(groups == groups.max()) < MIN_QUIET_SHARE:
                groups = np.minimum(groups, groups.max() - 1)
            if groups.any():
                return axis, groups
    return None


def sums_by_origin(values: np.ndarray, origins: np.ndarray | None, count: int) -> np.ndarray:
    """A column for each origin: its sum of squares, its count, and its count outside [0, 1]."""
    if origins is None:
        return np.array([[np.square(values, dtype=np.float64).sum()], [values.size], [0.0]])
    flat, origins = values.reshape(-1).astype(np.float64), origins.reshape(-1)
    terms = np.square(flat), None, (flat < -1e-6) | (flat > 1 + 1e-6)
    return np.array([np.bincount(origins, weights, count) for weights in terms], np.float64)


def part_of_each_origin(sums: np.ndarray) -> np.ndarray:
    """Group origins into parts by their root mean square, given `sums_by_origin`.

    All probabilities form one part: their range is [0, 1], even if the samples gave only tiny ones.
    """
    power, elements, outside_unit_range = sums
    sizes = np.sqrt(power / np.maximum(elements, 1))
    is_probability = (outside_unit_range == 0) & (sizes > 0)
    parts = group_by_size(np.where(is_probability, 0, sizes), PART_GAP)
    parts[is_probability] = parts.max() + 1 if sizes[~is_probability].any() else 0
    return parts


def group_by_size(sizes: np.ndarray, gap: float) -> np.ndarray:
    """Number groups from the largest size down. A drop by a factor of `gap` starts a new group."""
    order = np.argsort(-sizes, kind="stable")
    falling, groups = sizes[order], np.zeros(len(sizes), np.int64)
    groups[order[1:]] = np.cumsum(falling[:-1] >= gap * falling[1:])
    return np.where(sizes > DEAD * sizes.max(initial=0), groups, 0)
