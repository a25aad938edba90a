"""Metrics as records, so that the gate, the report and sweeps know none by name."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

DESCRIPTIONS = "scores"


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    # Of its values, and of a change in them.
    unit: str = ""
    change_unit: str = "points"
    lower_is_better: bool = False
    style: str = ".2f"
    # Whether the gate, budgets and sweeps go by it.
    judges: bool = False
    # Whether a ruined model is known to score badly. The user's own may be on any scale.
    shows_ruin: bool = True
    is_shown: bool = True

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    @property
    def noun(self) -> str:
        """The title within a sentence."""
        return self.title.lower() if self.title[1:].islower() else self.title

    @property
    def sign(self) -> int:
        """Times this, higher is better."""
        return -1 if self.lower_is_better else 1

    def amount(self, change: float) -> str:
        return f"{change:.4g} {self.change_unit}".strip()


@dataclass(frozen=True)
class Score:
    metric: Metric
    quantized: float
    # None for a metric that compares the two models with each other.
    of_float: float | None = None
    # The 95% interval of the change, or else of the value.
    interval: tuple[float, float] | None = None
    # The quantized model's value on each resample, which pairs it with other quantized models.
    draws: Sequence[float] = field(default=(), compare=False)

    @property
    def change(self) -> float:
        return 0.0 if self.of_float is None else self.quantized - self.of_float

    @property
    def loss(self) -> float:
        """Positive if the quantized model is worse, whichever way the metric runs."""
        return round(0.0 - self.metric.sign * self.change, 9)

    @property
    def loss_interval(self) -> tuple[float, float] | None:
        if self.interval is None:
            return None
        low, high = sorted(0.0 - self.metric.sign * end for end in self.interval)
        return low, high


# The figures that release 0.1.0 stored come with no descriptions.
CUSTOM = Metric("metric", "Metric", change_unit="", style=".4g", judges=True, shows_ruin=False)
TOP1 = Metric("top1", "Top-1", "%", judges=True)
MAP = Metric("map", "mAP", judges=True)


def as_figures(scores: Iterable[Score]) -> dict[str, Any]:
    """Flat keys for DVC and MLflow, and a list that describes them."""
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
    return figures | {DESCRIPTIONS: described} if described else figures


def scores_in(figures: Mapping[str, Any]) -> list[Score]:
    """Undo `as_figures`."""
    metrics = [Metric(**entry) for entry in figures.get(DESCRIPTIONS, ())]
    scores = []
    for metric in metrics or [own for own in (CUSTOM, TOP1, MAP) if own.key in figures]:
        key, of_float = metric.key, figures.get(f"float_{metric.key}")
        stem = key if of_float is None else f"{key}_change"
        ends = figures.get(f"{stem}_low"), figures.get(f"{stem}_high")
        interval = None if ends[0] is None or ends[1] is None else (ends[0], ends[1])
        scores.append(_Stored(metric, figures[key], of_float, interval, (), figures.get(stem, 0)))
    return list(scores)


def judged_score(figures: Mapping[str, Any]) -> Score | None:
    """The one that labels, or the user's function, gave to decide by."""
    return next((score for score in scores_in(figures) if score.metric.judges), None)


@dataclass(frozen=True)
class _Stored(Score):
    """Its change was rounded on its own, and is more exact than that of its rounded values."""

    stored_change: float = 0.0

    @property
    def change(self) -> float:
        return 0.0 if self.of_float is None else self.stored_change
