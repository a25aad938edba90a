"""How near a quantized model's outputs are to the float model's. This needs no labels."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ptqflow.core.parts import MASK, part_of_each_origin, sums_by_origin

# Stands for "identical" and for "not comparable", since JSON has no infinity.
LIMIT_DB = 200.0
# Under this, a model is refused.
FLOOR_DB = 15.0
# From here on, a model with no score of its own counts as faithful.
FAITHFUL_DB = 30.0
# The noise of this many values is known to about 1 dB.
MIN_VALUES = 32


@dataclass(frozen=True)
class Fidelity:
    """Sums over one output. The arrays have a column for each origin of its elements."""

    sums: np.ndarray
    noise: np.ndarray
    cosines: float
    rows: int

    @classmethod
    def of(
        cls,
        wanted: np.ndarray,
        got: np.ndarray,
        rows: int,
        origins: np.ndarray | None = None,
        count: int = 1,
    ) -> "Fidelity":
        """`origins` has a number under `count` for each element that is wanted.

        Outputs whose length follows the data, such as kept boxes, are padded with zeros.
        """
        if wanted.shape != got.shape:
            wanted, got, origins = _padded(wanted, got, origins)
        rows = rows if wanted.shape[:1] == (rows,) else 1
        a, b = (x.astype(np.float64).reshape(rows, x.size // rows) for x in (wanted, got))
        masked = ~np.isfinite(a)
        if (low := a <= MASK).any():
            masked |= low & (b <= MASK) & np.isclose(a, b, rtol=1e-3)
        a[masked] = b[masked] = 0
        is_finite = np.isfinite(b)
        b[~is_finite] = 0
        power, error = np.square(a), np.where(is_finite, np.square(a - b), np.inf)
        norms = np.sqrt(power.sum(1) * np.square(b).sum(1))
        cosines = np.where(norms > 0, (a * b).sum(1) / np.maximum(norms, 1e-300), (a == b).all(1))
        cosine_sum = float(cosines.sum()) if is_finite.all() else 0.0
        noise = (
            np.array([error.sum()])
            if origins is None
            else np.bincount(origins.reshape(-1), error.reshape(-1), count)
        )
        return cls(sums_by_origin(a, origins, count), noise, cosine_sum, rows)

    def __add__(self, other: "Fidelity") -> "Fidelity":
        return Fidelity(
            self.sums + other.sums,
            self.noise + other.noise,
            self.cosines + other.cosines,
            self.rows + other.rows,
        )

    @property
    def signal(self) -> np.ndarray:
        return np.asarray(self.sums[0])

    @property
    def parts(self) -> list[np.ndarray]:
        """The origins that are judged together."""
        parts = part_of_each_origin(self.sums)
        return [np.flatnonzero(parts == part) for part in np.unique(parts)]

    @property
    def worst_part(self) -> np.ndarray:
        return min(self.parts, key=self.sqnr_db_of)

    @property
    def sqnr_db(self) -> float:
        return self.sqnr_db_of(self.worst_part)

    def count(self, part: np.ndarray) -> int:
        return int(self.sums[1][part].sum())

    def sqnr_db_of(self, part: np.ndarray) -> float:
        if not (noise := float(self.noise[part].sum())):
            return LIMIT_DB
        ratio = float(self.signal[part].sum()) / noise
        return max(min(10 * math.log10(ratio), LIMIT_DB), -LIMIT_DB) if ratio else -LIMIT_DB

    @property
    def cosine(self) -> float:
        return self.cosines / self.rows

    @property
    def is_finite(self) -> bool:
        """Whether the quantized output is finite wherever the float one is."""
        return bool(np.isfinite(self.noise).all())


@dataclass(frozen=True)
class Agreement(Fidelity):
    """Of an output of indices. Its noise counts those that differ, however far apart they are."""

    # How often the float model gives each index.
    classes: Counter[float]

    @classmethod
    def between(cls, wanted: np.ndarray, got: np.ndarray) -> "Agreement":
        wanted, got = np.atleast_1d(wanted, got)
        is_present = np.ones(wanted.shape, bool), np.ones(got.shape, bool)
        classes, counts = np.unique(wanted, return_counts=True)
        (wanted, got, _), (had, has, _) = _padded(wanted, got, None), _padded(*is_present, None)
        size, same = (had | has).sum(), (had & has & (wanted == got)).sum()
        seen = Counter(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
        return cls(np.array([[size], [size], [0.0]]), np.array([size - same]), same, size, seen)

    def __add__(self, other: Fidelity) -> "Agreement":
        assert isinstance(other, Agreement)
        return Agreement(**vars(super().__add__(other)), classes=self.classes + other.classes)

    def sqnr_db_of(self, part: np.ndarray) -> float:
        """0 dB is as many changes as always giving the commonest index would make.

        The chance of a change grows with the size of the scores' error, so half as many are 6 dB.
        """
        if not (changed := float(self.noise.sum())):
            return LIMIT_DB
        others = self.classes.total() - max(self.classes.values(), default=0)
        return 20 * math.log10(max(others, 1) / changed)

    @property
    def cosine(self) -> float:
        """The share that agrees, which is the cosine of their one-hot forms."""
        return float(self.cosines / self.rows) if self.rows else 1.0


def _padded(
    wanted: np.ndarray, got: np.ndarray, origins: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    if wanted.ndim != got.ndim:
        wanted, got = wanted.reshape(-1), got.reshape(-1)
    shape = np.maximum(wanted.shape, got.shape)
    short, extra = ([(0, gap) for gap in shape - array.shape] for array in (wanted, got))
    if origins is not None:
        origins = origins.reshape(wanted.shape)
        origins = np.pad(origins, short, "edge") if origins.size else np.zeros(shape, origins.dtype)
    return np.pad(wanted, short), np.pad(got, extra), origins
