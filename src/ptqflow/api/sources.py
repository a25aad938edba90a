"""Turn a caller's data sources into samples for one model."""

import os
from dataclasses import dataclass
from typing import Any

from ptqflow.api.options import DropOptions, LabelOptions
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.facts import DataFacts
from ptqflow.data.loader import Loader
from ptqflow.data.samples import Samples
from ptqflow.folders.source import FloatModel
from ptqflow.tasks.datasets.reader import ReadOptions, read_samples
from ptqflow.tasks.datasets.splits import DataOptions, choose_split
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError


@dataclass(frozen=True)
class SourceReader:
    """Reads data for `model`. A `role`, such as "calibration", names the data in messages."""

    model: FloatModel
    options: ReadOptions

    def read(self, source: Any, role: str) -> Samples:
        return read_samples(source, self._loader(), role)[0]

    def read_labelled(
        self, source: Any, role: str, labels: LabelOptions, is_custom: bool, limit: int | None
    ) -> tuple[Samples, DataFacts]:
        """Read samples with labels. Set `is_custom` if the user gave a metric or postprocessing."""
        loader = self._loader()
        loader.looks_for_labels, loader.has_custom_scoring = not is_custom, is_custom
        if not isinstance(source, str | os.PathLike):
            if labels.describes_labels:
                raise InputError(
                    "labels, classes and label_offset are for data in files.\n"
                    "Give (input, class index) pairs instead."
                )
            loader.limit = limit
            return read_samples(source, loader, role)
        # Treat tuning or calibration data as an evaluation split too, so that its labels are read.
        data = DataOptions(
            evaluation=os.fspath(source),
            classes=labels.classes,
            label_offset=labels.label_offset,
            evaluation_labels=labels.labels,
            max_evaluation=limit,
        )
        entries, facts = choose_split(data, loader, role)
        return loader.store_entries(entries, role=None if role == "evaluation" else role), facts

    def read_tuning(
        self, source: Any, scoring: DropOptions, options: QuantizeOptions
    ) -> tuple[Samples | None, Task[Any]]:
        """Read optional tuning data, and choose its task. Only `budget_drop` needs labels."""
        scoring.check(options.budget_drop)
        if source is not None and options.budget_drop is not None:
            is_custom = bool(scoring.metric or scoring.postprocess)
            samples, facts = self.read_labelled(source, "tuning", scoring, is_custom, None)
            return samples, scoring.task(facts)
        if scoring.describes_labels:
            raise InputError("labels, classes and label_offset describe `tuning`.\nGive that too.")
        return None if source is None else self.read(source, "tuning"), scoring.task(DataFacts())

    def _loader(self) -> Loader:
        loader = self.model.adapt(self.options.loader(self.model.entry, self.model.location))
        loader.looks_for_labels = True
        return loader
