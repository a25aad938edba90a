"""How near a quantized model's outputs are to the float model's. This needs no labels."""

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np

from ptqflow.graph.joins import UNLIKE, group_by_size

# Stands for "identical" and for "not comparable", since JSON has no infinity.
LIMIT_DB = 200.0
# Under this, a model is refused by the gate and warned of elsewhere.
FLOOR_DB = 15.0
# Models mask scores with numbers like this, which would pass for a huge and perfect signal.
MASK = -9e3


def _nothing() -> np.ndarray:
    return np.zeros(1)


@dataclass(frozen=True)
class Fidelity:
    """Sums over one output. The arrays have an entry for each origin of its elements."""

    signal: np.ndarray = field(default_factory=_nothing)
    noise: np.ndarray = field(default_factory=_nothing)
    elements: np.ndarray = field(default_factory=_nothing)
    # How many of the float values lie outside [0, 1].
    improbable: np.ndarray = field(default_factory=_nothing)
    cosines: float = 0.0
    rows: int = 0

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
        if origins is None:
            signal, noise = (np.array([terms.sum()]) for terms in (power, error))
            return cls(signal, noise, cosines=cosine_sum, rows=rows)
        signal, noise, elements, improbable = (
            np.bincount(origins.reshape(-1), terms.reshape(-1), count).astype(np.float64)
            for terms in (power, error, ~masked, (a < -1e-6) | (a > 1 + 1e-6))
        )
        return cls(signal, noise, elements, improbable, cosine_sum, rows)

    def __add__(self, other: "Fidelity") -> "Fidelity":
        keys = (entry.name for entry in dataclasses.fields(self))
        return Fidelity(*(getattr(self, key) + getattr(other, key) for key in keys))

    @property
    def parts(self) -> list[np.ndarray]:
        """Origins that are judged together: all probabilities, and the others by their size.

        Probabilities have one range however small they were, as where a picture has no object.
        """
        sizes = np.sqrt(self.signal / np.maximum(self.elements, 1))
        is_probability = (self.improbable == 0) & (sizes > 0)
        groups = group_by_size(np.where(is_probability, 0, sizes), UNLIKE)
        groups[is_probability] = groups.max() + 1 if sizes[~is_probability].any() else 0
        return [np.flatnonzero(groups == group) for group in np.unique(groups)]

    @property
    def worst_part(self) -> np.ndarray:
        return min(self.parts, key=self.sqnr_db_of)

    @property
    def sqnr_db(self) -> float:
        return self.sqnr_db_of(self.worst_part)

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
