"""What every task does: read its labels, score two models' outputs, and show what changed."""

import dataclasses
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from ptqflow.data.entries import Entry
from ptqflow.data.facts import DataFacts
from ptqflow.data.labels import attach, nearby
from ptqflow.data.labels.classes import Classes
from ptqflow.data.loader import Loader
from ptqflow.data.samples import Arrays, Batch
from ptqflow.tasks.metrics import Score
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

# What a task keeps of one sample's two sets of outputs. It is small, since all are held at once.
Seen = TypeVar("Seen")
Splits = dict[str, list[Entry]]

# A score within this share of the way from chance to perfect is suspect.
NEAR_CHANCE = 0.1


@dataclass
class LabelContext:
    """What the splits' labels are read with."""

    loader: Loader
    # The user's list, in the order of the model's outputs.
    classes: Classes | None = None
    offset: int = 0
    # The splits that go unlabelled if their labels are unclear.
    optional: tuple[str, ...] = ("calibration",)
    # The splits whose labels show which classes there are.
    telling: tuple[str, ...] = ("evaluation",)
    # The class lists that came with the labels.
    found: list[Classes] = field(default_factory=list)
    # Whether the class names in the model's own files count.
    reads_model_config: bool = False

    def refuse_or_drop(self, role: str, entries: list[Entry], cause: InputError) -> list[Entry]:
        if role not in self.optional:
            raise InputError(f"{cause} For no labels, set data.{role}_labels to none.") from cause
        log.info("The %s data goes unlabelled. %s", role, str(cause).partition("\n")[0])
        return unlabelled(entries)

    def from_tables(self, entries: list[Entry]) -> list[Entry] | None:
        """With the labels of the tables in their folder, if there are any."""
        if self.loader.has_custom_scoring:
            nearby.warn_of_unused(entries, nearby.OWN_SCORING)
            return None
        return attach.with_labels_inside(entries, self.found)

    def warn_of_files_above(self, entries: list[Entry]) -> None:
        if self.telling != self.optional and not self.loader.has_custom_scoring:
            nearby.warn_of_files_above(entries, self.loader.logged)

    def names(self, classes: Classes | None) -> list[str] | None:
        """By the model's index, for a list that the labels count in."""
        if classes is None:
            return None
        return ["background"] * self.offset + classes.names[max(-self.offset, 0) :]


class Change(NamedTuple):
    """A sample's two predictions and its label, in words."""

    before: str
    after: str
    label: str | None = None


@dataclass(frozen=True)
class Task(ABC, Generic[Seen]):
    facts: DataFacts = field(default_factory=DataFacts)
    # Whether a text file is one text to cut into passages, and not a sample on each line.
    reads_running_text: ClassVar[bool] = False
    # Whether its own metrics do without labels.
    ignores_labels: ClassVar[bool] = False

    @classmethod
    def with_labels(
        cls, entries: list[Entry], path: Path | None, labelling: LabelContext
    ) -> list[Entry]:
        """A fault in labels that nobody named waits, since their split may not need them."""
        try:
            return cls.read_labels(entries, path, labelling)
        except InputError as fault:
            if path is not None:
                raise
            return [dataclasses.replace(entry, label=fault) for entry in entries]

    @classmethod
    def read_labels(
        cls, entries: list[Entry], path: Path | None, labelling: LabelContext
    ) -> list[Entry]:
        """One split's files with their labels. `path` is where the user says that these are."""
        return attach.with_label_text(entries, path)

    @classmethod
    def settle_labels(
        cls, splits: Splits, labelling: LabelContext
    ) -> tuple[Splits, list[str] | None]:
        """The labels as they are stored, and the names of the model's classes."""
        if cls.ignores_labels:
            labelling = dataclasses.replace(labelling, optional=tuple(splits))
        settled = {}
        for role, entries in splits.items():
            unclear = next((e.label for e in entries if isinstance(e.label, InputError)), None)
            settled[role] = labelling.refuse_or_drop(role, entries, unclear) if unclear else entries
        classes = labelling.classes or (
            labelling.loader.model_config.classes if labelling.reads_model_config else None
        )
        return settled, classes.names if classes and not cls.ignores_labels else None

    @abstractmethod
    def observe(self, wanted: Arrays, got: Arrays, batch: Batch) -> list[Seen]:
        """One for each sample, or none if these outputs are not the task's."""

    @abstractmethod
    def scores(self, seen: Sequence[Seen], labels: Sequence[Any], resamples: int) -> list[Score]:
        """With no `resamples`, intervals may be left out."""

    def is_near_chance(self, seen: Sequence[Seen], labels: Sequence[Any], score: float) -> bool:
        """Whether a ruined model could reach the float model's score. It warns of likely causes."""
        return False

    def reads_all(self, outputs: Arrays) -> bool:
        """Whether its score vouches for all of these float outputs. Most tasks read just one."""
        return len(outputs) <= 1

    def hits(self, seen: Sequence[Seen], labels: Sequence[Any]) -> list[bool] | None:
        """Whether the quantized model is right on each sample, if the metric is their share."""
        return None

    def difference(self, seen: Seen) -> float:
        """Above 0 if the prediction changed. The report shows the largest first."""
        return 0.0

    def describe(self, seen: Seen, label: Any) -> Change | None:
        return None

    def draw(self, seen: Seen, picture: np.ndarray, scale: float) -> list[np.ndarray]:
        """For the report. `picture` is the model's input as RGB bytes, resized by `scale`."""
        return [picture]


def unlabelled(entries: list[Entry]) -> list[Entry]:
    return [dataclasses.replace(entry, label=None) for entry in entries]


def by_sample(outputs: Arrays, count: int) -> list[Arrays]:
    """Each sample's outputs, with a batch axis of one."""
    return [
        {
            name: a[row : row + 1] if count > 1 and a.shape[:1] == (count,) else a
            for name, a in outputs.items()
        }
        for row in range(count)
    ]


def sample_pairs(wanted: Arrays, got: Arrays, batch: Batch) -> list[tuple[Arrays, Arrays, Any]]:
    """Each sample's float outputs, quantized outputs and label."""
    count = len(batch.names)
    return list(zip(by_sample(wanted, count), by_sample(got, count), batch.labels, strict=True))
