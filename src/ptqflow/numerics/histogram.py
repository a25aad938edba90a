"""Histograms over (-2^k, 2^k), which merge exactly and in any order."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

BINS = 4096
SMALLEST_EXPONENT = -60
LARGEST_EXPONENT = 126
# cv2.calcHist counts in float32.
EXACT_COUNT = 2**24


@dataclass(frozen=True, eq=False)
class Histogram:
    exponent: int
    counts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, peak: float, zeros: int) -> "Histogram":
        """Count finite float32 values of magnitude up to `peak`, leaving out their `zeros`."""
        exponent = math.frexp(peak)[1] if peak else SMALLEST_EXPONENT
        exponent = min(max(exponent, SMALLEST_EXPONENT), LARGEST_EXPONENT)
        limit = 2.0**exponent
        if peak >= limit:
            values = np.clip(values, -limit, limit * (1 - 1 / BINS))
        counts = np.zeros(BINS, np.int64)
        for start in range(0, values.size, EXACT_COUNT):
            row = values[None, start : start + EXACT_COUNT]
            part = cv2.calcHist([row], [0], None, [BINS], [-limit, limit])
            counts += part.reshape(-1).astype(np.int64)
        counts[BINS // 2] -= zeros
        return cls(exponent, counts)

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(-1, 1, BINS + 1) * 2.0**self.exponent

    def __add__(self, other: "Histogram") -> "Histogram":
        exponent = max(self.exponent, other.exponent)
        return Histogram(exponent, self._widened(exponent) + other._widened(exponent))

    def _widened(self, exponent: int) -> np.ndarray:
        if exponent == self.exponent:
            return self.counts
        merged = self.counts.reshape(-1, min(2 ** (exponent - self.exponent), BINS // 2)).sum(1)
        return np.pad(merged, (BINS - merged.size) // 2)
