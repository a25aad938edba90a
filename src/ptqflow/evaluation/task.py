"""What a model is for, as far as scoring it goes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ptqflow.base.errors import InputError
from ptqflow.data.samples import Arrays, Batch


class Task(Protocol):
    @property
    def metric(self) -> str:
        """The key of the figure that budgets and the export gate look at. Higher is better."""

    def predict(self, outputs: Arrays, batch: Batch) -> list[Any]:
        """One small prediction for each sample, or none if these outputs are not the task's."""

    def compare(
        self, wanted: Sequence[Any], got: Sequence[Any], labels: Sequence[Any], names: Sequence[str]
    ) -> dict[str, float]:
        """Figures for the float and the quantized model's predictions."""


def paired(key: str, of_float: float, of_quantized: float) -> dict[str, float]:
    return {f"float_{key}": of_float, key: of_quantized, f"{key}_change": of_quantized - of_float}


def by_sample(outputs: Arrays, count: int) -> list[Arrays]:
    """Each sample's outputs, with a batch axis of one."""
    return [
        {
            name: a[row : row + 1] if count > 1 and a.shape[:1] == (count,) else a
            for name, a in outputs.items()
        }
        for row in range(count)
    ]


@dataclass(frozen=True)
class OwnTask:
    """Scored by the user's functions. Samples with no label have their names in its place."""

    scores: Mapping[str, Callable[[list[Any], list[Any]], float]]
    postprocess: Callable[[Arrays], Any] | None = None
    metric: str = "metric"

    def predict(self, outputs: Arrays, batch: Batch) -> list[Any]:
        samples = by_sample(outputs, len(batch.names))
        return list(map(self.postprocess, samples)) if self.postprocess else samples

    def compare(
        self, wanted: Sequence[Any], got: Sequence[Any], labels: Sequence[Any], names: Sequence[str]
    ) -> dict[str, float]:
        truth = [
            name if label is None else label for label, name in zip(labels, names, strict=True)
        ]
        figures: dict[str, float] = {}
        for key in self.scores:
            figures |= paired(key, *(self._checked(key, side, truth) for side in (wanted, got)))
        return figures

    def _checked(self, key: str, predictions: Sequence[Any], truth: list[Any]) -> float:
        result = self.scores[key](list(predictions), truth)
        if not isinstance(result, int | float | np.number) or not np.isfinite(result):
            raise InputError(
                f"The metric function returned {str(result)[:60]}.\n"
                "Return one finite number, where higher is better."
            )
        return float(result)
