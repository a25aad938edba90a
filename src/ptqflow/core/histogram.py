"""Histograms of an activation's non-zero values, over the range (-2^exponent, 2^exponent).

To double the range, neighbouring bins are added in pairs. So histograms with different ranges merge
exactly and in any order, and calibration needs no first pass to find the ranges.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

# Bins per histogram: enough for an 8-bit step to span several. More would cost memory and time.
BINS = 4096
# These bounds keep 2^exponent, and the factor that maps values to bins, within float32.
MIN_EXPONENT, MAX_EXPONENT = -60, 126
# Values per call of cv2.calcHist: few enough to fit the cache, and to keep float32 counts exact.
CHUNK = 2**18


@dataclass(frozen=True, eq=False)
class Histogram:
    exponent: int
    counts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, peak: float, zeros: int) -> "Histogram":
        """Bin finite float32 values, given their largest magnitude and how many of them are 0."""
        exponent = math.frexp(peak)[1] if peak else MIN_EXPONENT
        exponent = min(max(exponent, MIN_EXPONENT), MAX_EXPONENT)
        limit, counts = 2.0**exponent, np.zeros(BINS, np.int64)
        if peak >= limit:
            values = np.clip(values, -limit, limit * (1 - 1 / BINS))
        for start in range(0, values.size, CHUNK):
            bins = values[None, start : start + CHUNK] * np.float32(BINS / 2 / limit)
            np.floor(bins, out=bins)
            bins += BINS // 2
            # calcHist counts 16-bit integers twice as fast as floats.
            part = cv2.calcHist([bins.astype(np.uint16)], [0], None, [BINS], [0, BINS])
            counts += part.reshape(-1).astype(np.int64)
        counts[BINS // 2] -= zeros
        return cls(exponent, counts)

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
