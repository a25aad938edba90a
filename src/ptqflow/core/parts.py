"""Tell apart the kinds of values that one output joins, such as boxes and scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# On one grid, the smaller of two ranges so far apart loses two bits.
UNLIKE = 4.0
# Channels have only their sizes to tell them apart, so the gap must be wider, and the quiet ones
# more than a few that training neglected.
UNLIKE_CHANNELS, MIN_QUIET_SHARE = UNLIKE**2, 1 / 8
# Fewer values of a channel may be small by chance.
MIN_VALUES = 4
# Beside the largest, a size under this is a channel that training switched off.
DEAD = 1e-6
# Models mask scores with numbers like this, which would pass for a huge and perfect signal.
MASK = -9e3


class Origins:
    """Where each element of each output comes from: a tensor, and a group of channels."""

    def __init__(self, traced: Mapping[str, list[str]], runs: Sequence[Mapping[str, Any]]) -> None:
        """`traced` has the tensors that outputs are joined from, and `runs` a few float results."""
        self.names, self._channels = dict(traced), dict[str, tuple[int, np.ndarray]]()
        for name in runs[0] if runs else ():
            if found := _unlike_axis([run[name] for run in runs if name in run]):
                self._channels[name] = axis, groups = found
                firsts = np.unique(groups, return_index=True)[1]
                self.names[name] = [
                    f"{tensor}, like index {first} of axis {axis}"
                    for tensor in traced.get(name, [name])
                    for first in firsts
                ]

    def of(self, name: str, output: np.ndarray, traced: np.ndarray | None) -> np.ndarray | None:
        """Indices into the output's `names`, from those into its tensors'."""
        if name not in self._channels:
            return traced
        axis, groups = self._channels[name]
        if output.shape[axis : axis + 1] != groups.shape:
            return np.zeros(output.shape, np.int64)
        count, along = groups.max() + 1, [1] * (output.ndim - axis - 1)
        tensors = 0 if traced is None else traced.astype(np.int64)
        return np.broadcast_to(tensors * count + groups.reshape(-1, *along), output.shape)

    def count(self, name: str) -> int:
        return len(self.names.get(name, [name]))


def unlike_channels(sizes: np.ndarray) -> np.ndarray | None:
    """Each channel's group, if they differ enough to have several."""
    groups = group_by_size(sizes, UNLIKE_CHANNELS)
    while groups.any() and np.mean(groups == groups.max()) < MIN_QUIET_SHARE:
        groups = np.minimum(groups, groups.max() - 1)
    return groups if groups.any() else None


def _unlike_axis(outputs: list[np.ndarray]) -> tuple[int, np.ndarray] | None:
    """The shortest axis of a fixed length along which the values fall into unlike groups."""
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
            if (groups := unlike_channels(peaks.astype(np.float64))) is not None:
                return axis, groups
    return None


def sums_by_origin(values: np.ndarray, origins: np.ndarray | None, count: int) -> np.ndarray:
    """Three rows: each origin's power, its number of values, and those outside [0, 1]."""
    if origins is None:
        return np.array([[np.square(values, dtype=np.float64).sum()], [values.size], [0.0]])
    flat, where = values.reshape(-1).astype(np.float64), origins.reshape(-1)
    terms = np.square(flat), None, (flat < -1e-6) | (flat > 1 + 1e-6)
    return np.array([np.bincount(where, weights, count) for weights in terms], np.float64)


def part_of_each_origin(sums: np.ndarray) -> np.ndarray:
    """All probabilities are one part, and the other origins are grouped by their size.

    Probabilities have one range however small they were, as where a picture has no object.
    """
    power, elements, improbable = sums
    sizes = np.sqrt(power / np.maximum(elements, 1))
    is_probability = (improbable == 0) & (sizes > 0)
    parts = group_by_size(np.where(is_probability, 0, sizes), UNLIKE)
    parts[is_probability] = parts.max() + 1 if sizes[~is_probability].any() else 0
    return parts


def group_by_size(sizes: np.ndarray, gap: float) -> np.ndarray:
    """A group for each size, from 0 for the largest. A new one starts behind each `gap`."""
    order = np.argsort(-sizes, kind="stable")
    falling, groups = sizes[order], np.zeros(len(sizes), np.int64)
    groups[order[1:]] = np.cumsum(falling[:-1] >= gap * falling[1:])
    return np.where(sizes > DEAD * sizes.max(initial=0), groups, 0)
