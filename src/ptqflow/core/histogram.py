"""Histograms of an activation's non-zero values, over the range (-2^exponent, 2^exponent).

Doubling such a range joins its bins in pairs. So histograms merge exactly and in any order, and
calibration needs no first pass to find the ranges.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

# An 8-bit step then spans several bins. More bins would cost memory and time for each tensor.
BINS = 4096
# Within these, a histogram's limit and the factor that maps values to its bins both fit float32.
MIN_EXPONENT, MAX_EXPONENT = -60, 126
# Small enough to stay in the cache, and for cv2.calcHist's float32 counts to be exact.
CHUNK = 2**18


@dataclass(frozen=True, eq=False)
class Histogram:
    exponent: int
    counts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, peak: float, zeros: int) -> "Histogram":
        """Count finite float32 values of magnitude up to `peak`, leaving out their `zeros`."""
        limit = 2.0 ** (exponent := _exponent(peak))
        if peak >= limit:
            values = np.clip(values, -limit, limit * (1 - 1 / BINS))
        return cls(exponent, _counts(values, zeros, exponent, exponent))

    @classmethod
    def of_each_sign(
        cls, values: np.ndarray, low: float, high: float, zeros: int
    ) -> tuple["Histogram", "Histogram"]:
        """Count the negative and the positive values into a histogram each, in one pass."""
        negative_exponent, positive_exponent = _exponent(max(-low, high)), _exponent(high)
        negative = _counts(values, zeros, negative_exponent, positive_exponent)
        positive = negative.copy()
        negative[BINS // 2 :] = positive[: BINS // 2] = 0
        return cls(negative_exponent, negative), cls(positive_exponent, positive)

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(-1, 1, BINS + 1) * 2.0**self.exponent

    def __add__(self, other: "Histogram") -> "Histogram":
        fine, coarse = (self, other) if self.exponent <= other.exponent else (other, self)
        added, counts = fine.counts, coarse.counts.copy()
        for _ in range(coarse.exponent - fine.exponent):
            if added.size > 2:
                added = added[::2] + added[1::2]
        start = (BINS - added.size) // 2
        counts[start : start + added.size] += added
        return Histogram(coarse.exponent, counts)


def _exponent(peak: float) -> int:
    exponent = math.frexp(peak)[1] if peak else MIN_EXPONENT
    return min(max(exponent, MIN_EXPONENT), MAX_EXPONENT)


def _counts(values: np.ndarray, zeros: int, exponent: int, positive_exponent: int) -> np.ndarray:
    """Count values into bins. The positive half may be finer: `positive_exponent <= exponent`."""
    counts = np.zeros(BINS, np.int64)
    for start in range(0, values.size, CHUNK):
        chunk = values[None, start : start + CHUNK]
        bins = chunk * np.float32(BINS / 2 / 2.0**exponent)
        if positive_exponent != exponent:
            np.maximum(bins, chunk * np.float32(BINS / 2 / 2.0**positive_exponent), out=bins)
        np.floor(bins, out=bins)
        bins += BINS // 2
        # calcHist counts 16-bit integers twice as fast as floats.
        part = cv2.calcHist([bins.astype(np.uint16)], [0], None, [BINS], [0, BINS])
        counts += part.reshape(-1).astype(np.int64)
    counts[BINS // 2] -= zeros
    return counts
