"""Metrics and their scores as plain records, so that other packages need not know any by name."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger(__name__)

DESCRIPTIONS_KEY = "scores"


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    # The units of a value, and of a change in the value.
    unit: str = ""
    change_unit: str = "points"
    lower_is_better: bool = False
    style: str = ".2f"
    # If true, the export gate, accuracy budgets and sweeps decide by this metric.
    judges: bool = False
    # If true, a broken model is known to score badly. A custom metric makes no such promise.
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
    # Set for a score that is read from a file, where it is more exact than the rounded values.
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


# Release 0.1.0 stored these three metrics without descriptions, so `scores_in` knows them.
CUSTOM = Metric("metric", "Metric", change_unit="", style=".4g", judges=True, shows_ruin=False)
TOP1 = Metric("top1", "Top-1", "%", judges=True)
MAP = Metric("map", "mAP", judges=True)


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
        described.append(dataclasses.asdict(score.metric))
    return figures | {DESCRIPTIONS_KEY: described} if described else figures


def scores_in(figures: Mapping[str, Any]) -> list[Score]:
    metrics = [Metric(**entry) for entry in figures.get(DESCRIPTIONS_KEY, ())]
    scores = []
    for metric in metrics or [known for known in (CUSTOM, TOP1, MAP) if known.key in figures]:
        key, of_float = metric.key, figures.get(f"float_{metric.key}")
        stem = key if of_float is None else f"{key}_change"
        ends = figures.get(f"{stem}_low"), figures.get(f"{stem}_high")
        interval = None if ends[0] is None or ends[1] is None else (ends[0], ends[1])
        scores.append(Score(metric, figures[key], of_float, interval, (), figures.get(stem, 0)))
    return scores


def judged_score(figures: Mapping[str, Any]) -> Score | None:
    """Return the score of the deciding metric. Without labels there is usually none."""
    return next((score for score in scores_in(figures) if score.metric.judges), None)
