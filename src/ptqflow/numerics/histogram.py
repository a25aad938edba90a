"""Histograms over (-2^k, 2^k), which merge exactly and in any order."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

BINS = 4096
SMALLEST_EXPONENT = -60
LARGEST_EXPONENT = 126
# Small enough to stay in the cache, and for cv2.calcHist's float32 counts to be exact.
CHUNK = 2**18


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
        for start in range(0, values.size, CHUNK):
            bins = values[None, start : start + CHUNK] * np.float32(BINS / 2 / limit)
            np.floor(bins, out=bins)
            bins += BINS // 2
            # It counts 16-bit integers twice as fast as floats.
            part = cv2.calcHist([bins.astype(np.uint16)], [0], None, [BINS], [0, BINS])
            counts += part.reshape(-1).astype(np.int64)
        counts[BINS // 2] -= zeros
        return cls(exponent, counts)

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(-1, 1, BINS + 1) * 2.0**self.exponent

    def __add__(self, other: "Histogram") -> "Histogram":
        narrow, wide = (self, other) if self.exponent <= other.exponent else (other, self)
        added, counts = narrow.counts, wide.counts.copy()
        for _ in range(wide.exponent - narrow.exponent):
            if added.size > 2:
                added = added[::2] + added[1::2]
        counts[(BINS - added.size) // 2 :][: added.size] += added
        return Histogram(wide.exponent, counts)
