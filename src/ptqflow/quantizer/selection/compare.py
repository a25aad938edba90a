"""Tell whether one quantized model is more faithful than another, beyond chance."""

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import scipy

# Two models closer than this are equally faithful for any practical purpose.
MIN_GAIN_DB = 0.1
# The typical difference between one sample's SQNR and the whole data set's SQNR.
SAMPLE_SPREAD_DB = 4.0
# The power of n normal errors has a deviation of 6 / sqrt(n) dB. This is twice that, for one value.
VALUE_SPREAD_DB = 12.0
# One of two equal models wins on all of n samples once in 2^n times. From 5 on, that is under 5%.
MIN_UNANIMOUS = 5


class Measurement(NamedTuple):
    """How close a quantized model is to the float model, in its least faithful output."""

    # The judged SQNR (see `evaluation/fidelity.py`).
    sqnr_db: float
    # That output's SQNR in each batch of samples.
    batch_sqnrs_db: tuple[float, ...] = ()
    # The loss in the task's metric, if the goal limits it.
    drop: float | None = None
    # The model failed to run, or gave NaN or infinity.
    is_broken: bool = False
    # The output is computed from a discrete decision such as TopK. If quantization changes one
    # decision, that adds more error than all the rounding does.
    follows_decision: bool = False
    # The same for a choice such as a router's. Unlike a ranking, it is mended by more precision.
    follows_choice: bool = False
    # The output has so few values that one uncertain sample can dominate its error.
    has_few_values: bool = False
    # The output's offset is so large that it is left out of `sqnr_db`.
    has_large_offset: bool = False
    # How much lower the SQNR may really be, beyond the goal's usual margin.
    doubt_db: float = 0.0

    @property
    def is_erratic(self) -> bool:
        return self.follows_decision or self.follows_choice or self.has_few_values


class Verdict(Enum):
    BETTER = auto()
    WORSE = auto()
    UNSURE = auto()


def compare(a: Measurement, b: Measurement) -> Verdict:
    """Say whether `a` is better than `b`, by a paired test: both ran on the same samples."""
    if a.is_broken or b.is_broken:
        return Verdict.WORSE if a.is_broken else Verdict.BETTER
    gain_db = a.sqnr_db - b.sqnr_db
    if abs(gain_db) < max(MIN_GAIN_DB, _margin_db(a, b)):
        return Verdict.UNSURE
    return Verdict.BETTER if gain_db > 0 else Verdict.WORSE


def is_clearly_better(a: Measurement, b: Measurement) -> bool:
    """Like `compare`, for an `a` that is seldom better: a win on a few samples must be large."""
    count = len(a.batch_sqnrs_db)
    is_large = a.sqnr_db - b.sqnr_db >= SAMPLE_SPREAD_DB / math.sqrt(max(count, 1))
    is_convincing = b.is_broken or is_large or count >= MIN_UNANIMOUS
    return is_convincing and compare(a, b) is Verdict.BETTER


def _margin_db(a: Measurement, b: Measurement) -> float:
    """Return how large a difference in SQNR could be chance."""
    gains_db = np.subtract(a.batch_sqnrs_db, b.batch_sqnrs_db)
    if (gains_db >= 0).all() or (gains_db <= 0).all():
        return 0.0
    if a.is_erratic or b.is_erratic:
        return math.inf
    low, high = scipy.stats.ttest_rel(a.batch_sqnrs_db, b.batch_sqnrs_db).confidence_interval()
    # One badly damaged sample widens the confidence interval so much that real damage would pass as
    # chance. So the margin is capped at the usual spread of a mean SQNR.
    return float(min((high - low) / 2, SAMPLE_SPREAD_DB / math.sqrt(len(gains_db))))
