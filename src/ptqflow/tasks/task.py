"""The interface of a task: compare two models' outputs, read labels, and show what changed.

A sample's label is None, text from a table, a class index, a list of boxes, or an `ArrayLabel`
(a mask, or an array from an .npz file), which `np.asarray` reads.
"""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from ptqflow.data.facts import DataFacts
from ptqflow.data.labels import attach
from ptqflow.data.labels.paired import Content
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.samples import Arrays, Batch
from ptqflow.graph.signature import describe
from ptqflow.tasks.labelling import LabelContext, Resolved, Split, Splits, label_error
from ptqflow.tasks.metrics import Score
from ptqflow.utils.errors import InputError, listing

# A record is what a task keeps of one sample's outputs. Keep it small: all stay in memory.
Record = TypeVar("Record")

# A score is near chance if it is in the lowest tenth of the range from chance to perfect. If the
# float model scores that low, its preprocessing or its labels are probably wrong.
NEAR_CHANCE = 0.1


class Clues(NamedTuple):
    """The facts from which the task is guessed when no setting names it."""

    config: ModelConfig
    # The samples' `Entry.kind`, such as "images" or "texts".
    kind: str
    # "mask", "picture" or "depth", if each image has a file of per-pixel labels.
    pixel_labels: Content | None


class Change(NamedTuple):
    """A sample's predictions before and after quantization, and its label, as text."""

    before: str
    after: str
    label: str | None = None


@dataclass(frozen=True)
class Task(ABC, Generic[Record]):
    """A subclass needs only `observe` and `scores`. Every other method has a default."""

    facts: DataFacts = field(default_factory=DataFacts)
    # If true, a text file is cut into passages. Otherwise each of its lines is a sample.
    reads_running_text: ClassVar[bool] = False
    # If true, the metrics need no labels, so unusable labels are never an error.
    ignores_labels: ClassVar[bool] = False

    # Scoring.

    @abstractmethod
    def observe(self, reference: Arrays, quantized: Arrays, batch: Batch) -> list[Record]:
        """Reduce both models' outputs to one record per sample, or [] if they cannot be scored."""

    @abstractmethod
    def scores(self, records: list[Record], labels: list[Any], resamples: int) -> list[Score]:
        """Compute the metrics, with confidence intervals from `resamples` bootstrap resamples."""

    def is_near_chance(self, records: list[Record], labels: list[Any], score: float) -> bool:
        """Tell whether the float model's `score` is so poor that a broken model could match it."""
        return False

    def reads_all(self, outputs: Arrays) -> bool:
        """Tell whether the metrics cover all of these outputs. Most tasks score only one."""
        return len(outputs) <= 1

    def hits(self, records: list[Record], labels: list[Any]) -> list[bool] | None:
        """For an accuracy metric, tell which samples the quantized model gets right."""
        return None

    # Automatic choice of the task, and labels.

    @classmethod
    def recognizes(cls, clues: Clues) -> bool:
        """Tell whether the model and its data look like this task's."""
        return False

    @classmethod
    def read_labels(cls, entries: Split, path: Path | None, context: LabelContext) -> Split:
        """Attach labels to one split's entries. `path` is the user's label file or folder."""
        return attach.with_label_text(entries, path)

    @classmethod
    def resolve_labels(cls, splits: Splits, context: LabelContext) -> Resolved:
        """Check all splits' labels together. Return their final form, and the class names."""
        if cls.ignores_labels:
            context = dataclasses.replace(context, optional_roles=tuple(splits))
        resolved = {}
        for role, entries in splits.items():
            error = label_error(entries)
            resolved[role] = context.refuse_or_drop(role, entries, error) if error else entries
        classes = context.classes
        if not classes and context.reads_model_config:
            classes = context.loader.model_config.classes
        return resolved, classes.names if classes and not cls.ignores_labels else None

    # The report's gallery of changed samples.

    def difference(self, record: Record) -> float:
        """Measure how much the prediction changed. The report shows the largest changes first."""
        return 0.0

    def describe(self, record: Record, label: Any) -> Change | None:
        """Put the change into words. If this returns None, the report has no gallery."""
        return None

    def draw(self, record: Record, image: np.ndarray, scale: float) -> list[np.ndarray]:
        """Draw the predictions on `image`: the model's input as RGB bytes, resized by `scale`."""
        return [image]


def wrong_outputs(task: str | None, needed: str, outputs: Arrays) -> InputError:
    shapes = listing(describe(array.shape, array.dtype) for array in outputs.values())
    cure = "Set the recipe's task to this model's."
    return InputError(f"The task is {task}, and no output has {needed}: {shapes}.\n{cure}")


def by_sample(outputs: Arrays, count: int) -> list[Arrays]:
    """Split a batch's outputs by sample, keeping a batch axis of length 1."""
    batched = {name: a for name, a in outputs.items() if count > 1 and a.shape[:1] == (count,)}
    return [outputs | {name: a[n : n + 1] for name, a in batched.items()} for n in range(count)]


def sample_pairs(reference: Arrays, quantized: Arrays, batch: Batch) -> list[tuple[Any, ...]]:
    before, after = (by_sample(outputs, len(batch.names)) for outputs in (reference, quantized))
    return list(zip(before, after, batch.labels, strict=True))
