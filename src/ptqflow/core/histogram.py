"""Histograms over (-2^k, 2^k), which merge exactly and in any order."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

BINS = 4096
MIN_EXPONENT = -60
MAX_EXPONENT = 126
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
        """Of the negative values and of the positive ones, which add up to that of all."""
        wide, narrow = _exponent(max(-low, high)), _exponent(high)
        negative = _counts(values, zeros, wide, narrow)
        positive = negative.copy()
        negative[BINS // 2 :] = positive[: BINS // 2] = 0
        return cls(wide, negative), cls(narrow, positive)

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(-1, 1, BINS + 1) * 2.0**self.exponent

    def __add__(self, other: "Histogram") -> "Histogram":
        narrow, wide = (self, other) if self.exponent <= other.exponent else (other, self)
        if narrow.exponent == wide.exponent:
            return Histogram(wide.exponent, wide.counts + narrow.counts)
        added, counts = narrow.counts, wide.counts.copy()
        for _ in range(wide.exponent - narrow.exponent):
            if added.size > 2:
                added = added[::2] + added[1::2]
        counts[(BINS - added.size) // 2 :][: added.size] += added
        return Histogram(wide.exponent, counts)


def _exponent(peak: float) -> int:
    exponent = math.frexp(peak)[1] if peak else MIN_EXPONENT
    return min(max(exponent, MIN_EXPONENT), MAX_EXPONENT)


def _counts(values: np.ndarray, zeros: int, of_negative: int, of_positive: int) -> np.ndarray:
    """Each sign has an exponent for its half of the bins. The positive one is not the larger."""
    counts = np.zeros(BINS, np.int64)
    for start in range(0, values.size, CHUNK):
        chunk = values[None, start : start + CHUNK]
        bins = chunk * np.float32(BINS / 2 / 2.0**of_negative)
        if of_positive != of_negative:
            np.maximum(bins, chunk * np.float32(BINS / 2 / 2.0**of_positive), out=bins)
        np.floor(bins, out=bins)
        bins += BINS // 2
        # It counts 16-bit integers twice as fast as floats.
        part = cv2.calcHist([bins.astype(np.uint16)], [0], None, [BINS], [0, BINS])
        counts += part.reshape(-1).astype(np.int64)
    counts[BINS // 2] -= zeros
    return counts
