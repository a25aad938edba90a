"""How near a quantized model's outputs are to the float model's. This needs no labels."""

import math
from dataclasses import dataclass

import numpy as np

# Stands for "identical" and for "not comparable", since JSON has no infinity.
LIMIT_DB = 200.0
# Models mask scores with numbers like this, which would pass for a huge and perfect signal.
MASK = -9e3


@dataclass(frozen=True)
class Fidelity:
    """Sums over one output."""

    signal: float = 0.0
    noise: float = 0.0
    cosines: float = 0.0
    rows: int = 0

    @classmethod
    def of(cls, wanted: np.ndarray, got: np.ndarray, rows: int) -> "Fidelity":
        """Outputs whose length follows the data, such as kept boxes, are padded with zeros."""
        if wanted.shape != got.shape:
            size = max(wanted.size, got.size)
            wanted, got = (np.pad(a.reshape(-1), (0, size - a.size)) for a in (wanted, got))
        rows = rows if wanted.shape[:1] == (rows,) else 1
        a, b = (x.astype(np.float64).reshape(rows, x.size // rows) for x in (wanted, got))
        masked = ~np.isfinite(a) | ((a <= MASK) & (b <= MASK) & np.isclose(a, b, rtol=1e-3))
        a[masked] = b[masked] = 0
        if not np.isfinite(b).all():
            return cls(float(np.square(a).sum()), math.inf, 0.0, rows)
        norms = np.sqrt(np.square(a).sum(1) * np.square(b).sum(1))
        cosines = np.where(norms > 0, (a * b).sum(1) / np.maximum(norms, 1e-300), (a == b).all(1))
        return cls(
            float(np.square(a).sum()), float(np.square(a - b).sum()), float(cosines.sum()), rows
        )

    def __add__(self, other: "Fidelity") -> "Fidelity":
        return Fidelity(
            self.signal + other.signal,
            self.noise + other.noise,
            self.cosines + other.cosines,
            self.rows + other.rows,
        )

    @property
    def sqnr_db(self) -> float:
        if not self.noise:
            return LIMIT_DB
        ratio = self.signal / self.noise
        return max(min(10 * math.log10(ratio), LIMIT_DB), -LIMIT_DB) if ratio else -LIMIT_DB

    @property
    def cosine(self) -> float:
        return self.cosines / self.rows
