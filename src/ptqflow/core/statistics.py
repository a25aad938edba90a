"""The statistics that calibration keeps of a tensor. `+` merges those of different runs."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ptqflow.core.histogram import Histogram

# Values up to this magnitude stay finite in float32 when they are scaled to the finest bins.
MAX_SAFE_VALUE = 2.0**50
# The distinct values that 8 bits hold.
MAX_DISCRETE_LEVELS = 256


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    """Totals over runs of the model. All fields but `non_finite` describe the finite values."""

    runs: int
    minimum: float
    maximum: float
    sum_of_minima: float
    sum_of_maxima: float
    # Each run's (max - min)^2 times its count of non-zeros. Only the stored format needs this.
    sum_of_squared_spans: float
    zeros: int
    non_finite: int
    histogram: Histogram

    @classmethod
    def of(cls, tensor: np.ndarray) -> "TensorStatistics":
        values = np.ascontiguousarray(tensor, np.float32).reshape(-1)
        low, high = _extremes(values)
        if not math.isfinite(low + high):
            values = values[np.isfinite(values)]
            low, high = _extremes(values)
        zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
        histogram = Histogram.of(values, max(-low, high), zeros)
        return cls._of_run(low, high, values.size, zeros, histogram, tensor.size - values.size)

    @classmethod
    def around_relu(
        cls, tensor: np.ndarray, ceiling: float = math.inf
    ) -> tuple["TensorStatistics", "TensorStatistics"]:
        """The statistics of `tensor` and of clip(tensor, 0, ceiling), from one histogram pass."""
        values = np.ascontiguousarray(tensor, np.float32).reshape(-1)
        low, high = _extremes(values)
        if not -MAX_SAFE_VALUE < low < 0 < high < MAX_SAFE_VALUE:
            return cls.of(values), cls.of(np.clip(values, 0, ceiling))
        zeros, top = int(np.count_nonzero(values == 0)), min(high, ceiling)
        capped = np.minimum(values, top) if top < high else values
        negative, positive = Histogram.of_each_sign(capped, low, top, zeros)
        whole = negative + positive
        if top < high:
            # The input's values above the ceiling were counted at it. Move them to their bins.
            over, at_top = values[values > top], _single_value_histogram(top)
            whole += Histogram(at_top.exponent, -over.size * at_top.counts)
            whole += Histogram.of(over, high, 0)
        return (
            cls._of_run(low, high, values.size, zeros, whole),
            cls._of_run(0.0, top, values.size, zeros + int(negative.counts.sum()), positive),
        )

    @classmethod
    def joined(cls, parts: Sequence["TensorStatistics"]) -> "TensorStatistics":
        """The statistics of a concatenation, from those of its parts in the same run."""
        if len(parts) == 1:
            return parts[0]
        total = sum(parts[1:], parts[0])
        nonempty = [part for part in parts if part.zeros or part.histogram.counts.any()]
        low = min((part.minimum for part in nonempty), default=0.0)
        high = max((part.maximum for part in nonempty), default=0.0)
        size = int(total.histogram.counts.sum()) + total.zeros
        return cls._of_run(low, high, size, total.zeros, total.histogram, total.non_finite)

    @classmethod
    def _of_run(
        cls, low: float, high: float, size: int, zeros: int, binned: Histogram, non_finite: int = 0
    ) -> "TensorStatistics":
        squared_spans = (max(high, 0) - min(low, 0)) ** 2 * (size - zeros)
        return cls(1, low, high, low, high, squared_spans, zeros, non_finite, binned)

    def __add__(self, other: "TensorStatistics") -> "TensorStatistics":
        return TensorStatistics(
            self.runs + other.runs,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.sum_of_minima + other.sum_of_minima,
            self.sum_of_maxima + other.sum_of_maxima,
            self.sum_of_squared_spans + other.sum_of_squared_spans,
            self.zeros + other.zeros,
            self.non_finite + other.non_finite,
            self.histogram + other.histogram,
        )

    @functools.cached_property
    def size(self) -> float:
        """The mean number of elements in a run."""
        return (int(self.histogram.counts.sum()) + self.zeros + self.non_finite) / self.runs

    @functools.cached_property
    def is_discrete(self) -> bool:
        """Whether the tensor takes a few separate values, as pixels do, which min-max preserves."""
        bins = np.flatnonzero(self.histogram.counts)
        return bool(bins.size < 2 or (bins.size <= MAX_DISCRETE_LEVELS and np.diff(bins).min() > 1))

    def occupied(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the count of each bin that is not empty."""
        edges, counts = self.histogram.edges, self.histogram.counts
        bins = np.flatnonzero(counts)
        centres = np.clip((edges[bins] + edges[bins + 1]) / 2, self.minimum, self.maximum)
        return centres, counts[bins].astype(np.float64)


@dataclass(frozen=True, eq=False)
class ChannelStatistics:
    """Per-channel totals, from which rescale factors are chosen. The extremes include 0."""

    # The number of values in each channel.
    count: int
    minimum: np.ndarray
    maximum: np.ndarray
    sum_of_squares: np.ndarray
    non_zeros: np.ndarray

    @classmethod
    def of(cls, tensor: np.ndarray, axis: int) -> "ChannelStatistics":
        others = tuple(i for i in range(tensor.ndim) if i != axis % tensor.ndim)
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.square(tensor).sum(others).astype(np.float64)
        return cls(
            tensor.size // tensor.shape[axis],
            tensor.min(others, initial=0),
            tensor.max(others, initial=0),
            squares,
            (tensor != 0).sum(others, dtype=np.uint32).astype(np.int64),
        )

    def __add__(self, other: "ChannelStatistics") -> "ChannelStatistics":
        return ChannelStatistics(
            self.count + other.count,
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
            self.sum_of_squares + other.sum_of_squares,
            self.non_zeros + other.non_zeros,
        )


@functools.lru_cache(16)
def _single_value_histogram(value: float) -> Histogram:
    return Histogram.of(np.array([value], np.float32), value, 0)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
