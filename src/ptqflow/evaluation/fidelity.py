"""How close a quantized model's outputs are to the float model's. This needs no labels.

The measure is the signal-to-quantization-noise ratio: SQNR = 10 log10(signal power / error power).
An output may concatenate values of very different sizes, such as boxes and scores. So each element
has an *origin*: the tensor and channel group that it came from. Origins of similar magnitude form a
*part* (see `core.parts`), and the output's SQNR is that of its worst part.

A large offset can hide an error too (see `core.variation`). The *varying* SQNR leaves out the
offset's power. The *read* SQNR is that of what the task reads in an output (see `tasks.reading`).
Selection and the gate go by the *judged* SQNR: the read one if there is one, or the varying one for
a part with a large offset, or else the plain one.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import scipy

from ptqflow.core.goal import FLOOR_DB
from ptqflow.core.parts import MASK, part_of_each_origin, sums_by_origin
from ptqflow.tasks.reading import Reading

# SQNRs are clipped to plus or minus this, since JSON has no infinity.
LIMIT_DB = 200.0
# An SQNR measured on fewer output values than this is uncertain by more than about 1 dB.
MIN_VALUES = 32


@dataclass(frozen=True)
class Fidelity:
    """Running sums for one output. Add those of several batches to get the total."""

    # Shape (3, origins): each origin's signal power, number of values, and number outside [0, 1].
    # `core.parts` groups the origins by these sums.
    sums: np.ndarray
    # The squared error of each origin. It is infinite if only the quantized output is not finite.
    noise: np.ndarray
    # The cosine similarities of `rows` samples, summed.
    cosine_sum: float
    rows: int
    # The power of what the task reads in this output, and how much of it changed, if that is known.
    read: np.ndarray | None = field(default=None, kw_only=True)

    @classmethod
    def of(
        cls,
        expected: np.ndarray,
        actual: np.ndarray,
        rows: int,
        origins: np.ndarray | None = None,
        origin_count: int = 1,
    ) -> "Fidelity":
        """Compare one batch of `rows` samples. `origins` has each element's origin index.

        If the lengths differ, as with detected boxes, the shorter output is padded with zeros.
        """
        if expected.shape != actual.shape:
            expected, actual, origins = _padded(expected, actual, origins)
        rows = rows if expected.shape[:1] == (rows,) else 1
        x, y = (a.astype(np.float64).reshape(rows, a.size // rows) for a in (expected, actual))
        # Set masked logits (-inf, -1e9) to 0, or they would count as a huge error-free signal.
        masked = ~np.isfinite(x)
        if (very_negative := x <= MASK).any():
            masked |= very_negative & (y <= MASK) & np.isclose(x, y, rtol=1e-3)
        x[masked] = y[masked] = 0
        is_finite = np.isfinite(y)
        y[~is_finite] = 0
        error = np.where(is_finite, np.square(x - y), np.inf)
        noise = np.array([error.sum()])
        if origins is not None:
            noise = np.bincount(origins.reshape(-1), error.reshape(-1), origin_count)
        cosine_sum = float(_cosines(x, y).sum()) if is_finite.all() else 0.0
        return cls(sums_by_origin(x, origins, origin_count), noise, cosine_sum, rows)

    def __add__(self, other: "Fidelity") -> "Fidelity":
        sums, noise = self.sums + other.sums, self.noise + other.noise
        cosine_sum, rows = self.cosine_sum + other.cosine_sum, self.rows + other.rows
        read = None if self.read is None or other.read is None else self.read + other.read
        return Fidelity(sums, noise, cosine_sum, rows, read=read)

    def with_reading(
        self, reading: Reading, expected: np.ndarray, actual: np.ndarray
    ) -> "Fidelity":
        """Add the sums for what the task reads. A faulty output is left to the plain SQNR."""
        if expected.shape != actual.shape or not np.isfinite(self.noise).all():
            return self
        change = reading.change(actual.astype(np.float64) - expected)
        return replace(self, read=np.array([reading.power, change]))

    @property
    def read_db(self) -> float | None:
        """The change in dB. It is in proportion to the error, so halving it is worth 6 dB."""
        return None if self.read is None else _decibels(*np.square(self.read))

    @property
    def signal(self) -> np.ndarray:
        return np.asarray(self.sums[0])

    @property
    def parts(self) -> list[np.ndarray]:
        """The indices of the origins in each part."""
        parts = part_of_each_origin(self.sums)
        return [np.flatnonzero(parts == part) for part in np.unique(parts)]

    @property
    def sqnr_db(self) -> float:
        return min(map(self.sqnr_db_of, self.parts))

    def value_count(self, part: np.ndarray) -> int:
        return int(self.sums[1][part].sum())

    def sqnr_db_of(self, part: np.ndarray, share: float = 1.0) -> float:
        """A part's SQNR, if only this `share` of its power counts as signal."""
        return _decibels(share * self.signal[part].sum(), self.noise[part].sum())

    @property
    def cosine(self) -> float:
        """The mean cosine similarity of the samples."""
        return float(self.cosine_sum / self.rows) if self.rows else 1.0


@dataclass(frozen=True)
class Agreement(Fidelity):
    """The fidelity of an output of indices, such as an ArgMax's classes.

    The distance between two indices means nothing, so they are compared as one-hot vectors:
    `noise` counts the indices that differ, and `cosine` is the share that agree.
    """

    # How often the float model gives each index.
    frequencies: Counter[float]

    @classmethod
    def between(cls, expected: np.ndarray, actual: np.ndarray) -> "Agreement":
        expected, actual = np.atleast_1d(expected, actual)
        indices, counts = np.unique(expected, return_counts=True)
        frequencies = Counter(dict(zip(indices.tolist(), counts.tolist(), strict=True)))
        if expected.ndim != actual.ndim:
            expected, actual = expected.reshape(-1), actual.reshape(-1)
        # If the outputs differ in length, each index beyond the shorter one counts as changed.
        overlap = tuple(map(slice, np.minimum(expected.shape, actual.shape)))
        same = (expected[overlap] == actual[overlap]).sum()
        total = expected.size + actual.size - expected[overlap].size
        sums = np.array([[total], [total], [0.0]])
        return cls(sums, np.array([total - same]), same, total, frequencies)

    def __add__(self, other: Fidelity) -> "Agreement":
        assert isinstance(other, Agreement)
        frequencies = self.frequencies + other.frequencies
        return Agreement(**vars(super().__add__(other)), frequencies=frequencies)

    def sqnr_db_of(self, part: np.ndarray, share: float = 1.0) -> float:
        """Express the agreement in dB. A model that always gives the commonest index has 0 dB.

        The number of changed indices is roughly proportional to the error of their logits. So
        halving that number is worth 6 dB, like halving the error.
        """
        if not (changed := float(self.noise.sum())):
            return LIMIT_DB
        not_commonest = self.frequencies.total() - max(self.frequencies.values(), default=0)
        return 20 * math.log10(max(not_commonest, 1) / changed)


@dataclass(frozen=True)
class Overlap(Fidelity):
    """The fidelity of a next token's logits, as the share of the probability that moves.

    Their plain SQNR would count a shift of all logits, and the errors of tokens that are never
    chosen. Neither changes a prediction. A model that finds all tokens equally likely has 0 dB.
    """

    @classmethod
    @np.errstate(invalid="ignore")
    def between(cls, expected: np.ndarray, actual: np.ndarray) -> "Overlap":
        power = moved = 0.0
        for rows in zip(expected[0], actual[0], strict=True):
            p, q = (scipy.special.softmax(row.astype(np.float32)) for row in rows)
            if np.isfinite(p).all():
                power += float(np.abs(p - 1 / len(p)).sum()) / 2
                moved += float(np.abs(p - q).sum()) / 2 if np.isfinite(q).all() else math.inf
        count = expected.shape[1]
        sums = np.array([[power], [expected.size], [0.0]])
        return cls(sums, np.array([moved]), max(count - moved, 0), count)

    def __add__(self, other: Fidelity) -> "Overlap":
        return Overlap(**vars(super().__add__(other)))

    def sqnr_db_of(self, part: np.ndarray, share: float = 1.0) -> float:
        """What moves is in proportion to the logits' error, so halving it is worth 6 dB."""
        return _decibels(self.signal.sum() ** 2, self.noise.sum() ** 2)


def judged_db(figures: Mapping[str, Any], limit_db: float | None = None) -> float:
    """The SQNR that counts. A user's limit above the default binds the plain SQNR too."""
    judged = figures.get("judged_sqnr_db", figures["sqnr_db"])
    return float(min(judged, figures["sqnr_db"]) if (limit_db or 0) > FLOOR_DB else judged)


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return LIMIT_DB
    ratio = float(signal) / float(noise)
    return max(min(10 * math.log10(ratio), LIMIT_DB), -LIMIT_DB) if ratio else -LIMIT_DB


def _cosines(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The cosine similarity of each pair of rows. Two rows of zeros count as identical."""
    norms = np.sqrt(np.square(x).sum(1) * np.square(y).sum(1))
    cosines = (x * y).sum(1) / np.maximum(norms, 1e-300)
    return np.asarray(np.where(norms > 0, cosines, (x == y).all(1)))


def _padded(
    expected: np.ndarray, actual: np.ndarray, origins: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Pad both outputs with zeros to one shape. New elements take their neighbour's origin."""
    if expected.ndim != actual.ndim:
        expected, actual = expected.reshape(-1), actual.reshape(-1)
    shape = np.maximum(expected.shape, actual.shape)

    def padded(array: np.ndarray, mode: Literal["constant", "edge"] = "constant") -> np.ndarray:
        return np.pad(array, [(0, missing) for missing in shape - array.shape], mode)

    if origins is not None:
        origins = padded(origins.reshape(expected.shape), "edge" if origins.size else "constant")
    return padded(expected), padded(actual), origins
