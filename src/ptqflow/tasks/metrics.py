"""Metrics, their scores, and 95% confidence intervals by a formula or by a paired bootstrap.

Scores are plain records, so that other packages need not know any metric by name.
"""

import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy

log = logging.getLogger(__name__)

DESCRIPTIONS_KEY = "scores"
# The normal distribution's 97.5% quantile.
Z_95 = 1.959964
# The number of bootstrap resamples. Of 1,000, 25 lie beyond each end of a 95% interval.
RESAMPLES = 1000
# A metric's value on each row of `resample_counts`.
Draws = np.ndarray


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    # The units of a value, and of a change in the value.
    unit: str = ""
    change_unit: str = "points"
    lower_is_better: bool = False
    style: str = ".2f"
    # The export gate, accuracy budgets and sweeps decide by the main metric.
    is_main: bool = False
    # Whether a broken model is sure to score badly. If not, the export gate also checks the SQNR.
    shows_ruin: bool = True
    is_shown: bool = True

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    @property
    def noun(self) -> str:
        """The title as it is written within a sentence."""
        return self.title.lower() if self.title[1:].islower() else self.title

    @property
    def sign(self) -> int:
        """The factor that makes higher values better."""
        return -1 if self.lower_is_better else 1

    def amount(self, change: float) -> str:
        return f"{change:.4g} {self.change_unit}".strip()

    def warn_of_chance(self, score: float, chance: str, suspects: str) -> None:
        """Warn that the float model scores so badly that its setup is likely to be wrong."""
        cause = f"The float model's {self.noun} is {score:.1f}{self.unit}, and {chance}"
        log.warning("%s. Check %s.", cause, suspects)


@dataclass(frozen=True)
class Score:
    metric: Metric
    quantized: float
    # The float model's value. None for a metric that compares the two models with each other.
    of_float: float | None = None
    # The 95% confidence interval of the change, or of the value if there is no float value.
    interval: tuple[float, float] | None = None
    # The quantized model's value on each resample, for paired comparisons of quantized models.
    draws: Sequence[float] = field(default=(), compare=False)
    # For a score read from a file: the stored change, more exact than subtracting rounded values.
    stored_change: float | None = field(default=None, compare=False)

    @property
    def change(self) -> float:
        if self.of_float is None:
            return 0.0
        return self.quantized - self.of_float if self.stored_change is None else self.stored_change

    @property
    def loss(self) -> float:
        """The change, signed so that it is positive if the quantized model is worse."""
        return round(0.0 - self.metric.sign * self.change, 9)

    @property
    def loss_interval(self) -> tuple[float, float] | None:
        if self.interval is None:
            return None
        low, high = sorted(0.0 - self.metric.sign * end for end in self.interval)
        return low, high


# The key under which metrics.json stores each field of a Metric.
KEYS = {field.name: field.name for field in dataclasses.fields(Metric)} | {"is_main": "judges"}
# Files of release 0.1.0 do not describe their metrics, so `scores_in` falls back on these three.
CUSTOM = Metric("metric", "Metric", change_unit="", style=".4g", is_main=True, shows_ruin=False)
TOP1 = Metric("top1", "Top-1", "%", is_main=True)
MAP = Metric("map", "mAP", is_main=True)


def resample_counts(samples: int, resamples: int) -> np.ndarray:
    """Draw bootstrap resamples, each a row of how often every sample is counted.

    Row 0 counts each sample once. The seed is fixed, so that all models get the same resamples.
    """
    random, rows = np.random.default_rng(0), np.ones((1 + resamples, samples), np.float32)
    for row in rows[1:]:
        row[:] = np.bincount(random.integers(samples, size=samples), minlength=samples)
    # Resamples of a single sample would give an interval of zero width.
    return rows if samples > 1 else rows[:1]


def bootstrapped(metric: Metric, quantized: Draws, of_float: Draws | None = None) -> Score:
    spread = (quantized if of_float is None else quantized - of_float)[1:]
    spread = spread[np.isfinite(spread)]
    interval = tuple(np.percentile(spread, [2.5, 97.5]).tolist()) if len(spread) else None
    before = None if of_float is None else float(of_float[0])
    return Score(metric, float(quantized[0]), before, interval, quantized[1:].tolist())


def ratio(counts: np.ndarray, parts: Sequence[float], wholes: Sequence[float]) -> np.ndarray:
    numerator, denominator = (counts @ np.array([parts, wholes], np.float64).T).T
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))


def mean(counts: np.ndarray, values: Sequence[float]) -> np.ndarray:
    return ratio(counts, values, [1] * len(values))


def proportion(metric: Metric, hits: Sequence[bool]) -> Score:
    """Score the percentage of hits, with Wilson's interval."""
    test = scipy.stats.binomtest(int(sum(hits)), len(hits))
    low, high = test.proportion_ci(method="wilson")
    return Score(metric, 100 * float(test.statistic), None, (100 * float(low), 100 * float(high)))


def paired_interval(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """Compute Agresti and Min's interval for a change in accuracy, in percentage points."""
    gained, lost = int((after & ~before).sum()) + 0.5, int((before & ~after).sum()) + 0.5
    count = len(before) + 2
    change = (gained - lost) / count
    margin = Z_95 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return 100 * max(change - margin, -1), 100 * min(change + margin, 1)


def as_figures(scores: Iterable[Score]) -> dict[str, Any]:
    """Flatten scores into keys for DVC and MLflow, with a list that describes the metrics."""
    figures, described = dict[str, Any](), []
    for score in scores:
        key = stem = score.metric.key
        if score.of_float is None:
            figures[key] = score.quantized
        else:
            stem = f"{key}_change"
            figures |= {f"float_{key}": score.of_float, key: score.quantized, stem: score.change}
        if score.interval:
            figures |= {f"{stem}_low": score.interval[0], f"{stem}_high": score.interval[1]}
        described.append({stored: getattr(score.metric, name) for name, stored in KEYS.items()})
    return figures | {DESCRIPTIONS_KEY: described} if described else figures


def scores_in(figures: Mapping[str, Any]) -> list[Score]:
    entries = figures.get(DESCRIPTIONS_KEY, ())
    metrics = [Metric(**{n: entry[k] for n, k in KEYS.items() if k in entry}) for entry in entries]
    scores = []
    for metric in metrics or [known for known in (CUSTOM, TOP1, MAP) if known.key in figures]:
        key, of_float = metric.key, figures.get(f"float_{metric.key}")
        stem = key if of_float is None else f"{key}_change"
        ends = figures.get(f"{stem}_low"), figures.get(f"{stem}_high")
        interval = None if ends[0] is None or ends[1] is None else (ends[0], ends[1])
        scores.append(Score(metric, figures[key], of_float, interval, (), figures.get(stem, 0)))
    return scores


def main_score(figures: Mapping[str, Any]) -> Score | None:
    return next((score for score in scores_in(figures) if score.metric.is_main), None)
