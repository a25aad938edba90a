"""Settings and helpers for reading labels, shared by all tasks."""

import dataclasses
import logging
from dataclasses import dataclass, field

from ptqflow.data.entries import Entry
from ptqflow.data.labels import attach, nearby
from ptqflow.data.labels.classes import Classes
from ptqflow.data.loader import Loader
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

# The entries of each split, by its role: calibration, tuning or evaluation.
Split = list[Entry]
Splits = dict[str, Split]
# The splits with their final labels, and the model's class names.
Resolved = tuple[Splits, list[str] | None]


@dataclass
class LabelContext:
    loader: Loader
    # From data.classes, in the order of the model's outputs.
    classes: Classes | None = None
    # Added to each label: 1 for a model whose first class is a background.
    offset: int = 0
    # In these splits, unusable labels are dropped. In the others they are an error.
    optional_roles: tuple[str, ...] = ("calibration",)
    # The splits whose labels determine the set of classes.
    class_roles: tuple[str, ...] = ("evaluation",)
    # The class lists that were found beside the labels, such as in a YOLO data.yaml.
    found_classes: list[Classes] = field(default_factory=list)
    # Whether to use the class names in the model's config files.
    reads_model_config: bool = False

    def refuse_or_drop(self, role: str, entries: Split, cause: InputError) -> Split:
        if role not in self.optional_roles:
            raise InputError(f"{cause} For no labels, set data.{role}_labels to none.") from cause
        log.info("The %s data goes unlabelled. %s", role, str(cause).partition("\n")[0])
        return unlabelled(entries)

    def from_tables(self, entries: Split) -> Split | None:
        """Label the entries from the tables in their folder. Return None if there are none."""
        if self.loader.has_custom_scoring:
            nearby.warn_of_unused(entries, nearby.OWN_SCORING)
            return None
        return attach.with_labels_inside(entries, self.found_classes)

    def warn_of_files_above(self, entries: Split) -> None:
        """Warn of a likely label file in the parent folder, which is never read."""
        if "evaluation" in self.class_roles and not self.loader.has_custom_scoring:
            nearby.warn_of_files_above(entries, self.loader.logged)

    def names(self, classes: Classes | None) -> list[str] | None:
        """Return the class names in the model's output order, after applying `offset`."""
        backgrounds, first = ["background"] * self.offset, max(-self.offset, 0)
        return None if classes is None else backgrounds + classes.names[first:]


def unlabelled(entries: Split) -> Split:
    return [dataclasses.replace(entry, label=None) for entry in entries]


def label_error(entries: Split) -> InputError | None:
    """Return the error from reading the labels, if any. It is stored as each entry's label."""
    return next((entry.label for entry in entries if isinstance(entry.label, InputError)), None)
