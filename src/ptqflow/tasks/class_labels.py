"""Map a classifier's labels to its output indices. A mismatch fails early, before calibration."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from ptqflow.data.entries import Entry
from ptqflow.data.files.tables import class_names
from ptqflow.data.files.text import folded, whole_number
from ptqflow.data.labels import attach
from ptqflow.data.labels.classes import IMAGENET_CLASSES, Classes, imagenet_classes
from ptqflow.graph.signature import Port
from ptqflow.tasks.labelling import LabelContext, Resolved, Split, Splits, label_error, unlabelled
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

GIVE_CLASSES = (
    "Set data.classes to a file of all the model's classes, as the labels spell them: one a line, "
    "in the model's order and with no title."
)


def resolve_classes(splits: Splits, context: LabelContext) -> Resolved:
    """Replace class names by indices. Text labels that cannot be classes stay as they are."""
    splits = {role: _with_stated_names(split, context) for role, split in splits.items()}
    splits = {role: _complete_or_none(role, split, context) for role, split in splits.items()}
    defining = [entry for role in context.class_roles for entry in splits[role]]
    classes, config = context.classes, context.loader.model_config
    try:
        if classes is None and (classes := _model_classes(defining, context)):
            # These classes are in the model's order already, so no offset applies.
            context = dataclasses.replace(context, offset=0)
        classes = classes or _data_classes(defining, context)
        _check_fit(defining, classes, context)
    except InputError as error:
        return {role: _unusable(role, splits[role], error, context) for role in splits}, None
    if classes and _are_free_text(defining, classes, context):
        return splits, None
    resolved = {}
    for role, entries in splits.items():
        try:
            resolved[role] = attach.with_class_indices(entries, classes, context.offset, defining)
        except InputError as error:
            resolved[role] = context.refuse_or_drop(role, entries, error)
    if classes is None and context.reads_model_config and config.classes:
        return resolved, config.classes.names
    return resolved, context.names(classes)


def score_counts(outputs: list[Port]) -> set[int | None]:
    """Return the lengths of the outputs that could be class scores. None is a dynamic length."""
    counts = set[int | None]()
    for port in outputs:
        if not port.dtype.startswith("float"):
            continue
        shape = port.shape or ("?", "?")
        sizes = [size for size in shape[1:] if size != 1]
        if len(sizes) == 1:
            counts.add(sizes[0] if isinstance(sizes[0], int) else None)
        elif len(shape) == 1 and isinstance(shape[0], int) and shape[0] > 1:
            counts.add(shape[0])
    return counts


def _unusable(role: str, entries: Split, cause: InputError, context: LabelContext) -> Split:
    if all(entry.label is None for entry in entries):
        return entries
    # Subfolders might not be classes if the user gave only calibration data, or a custom metric.
    # In those cases a mismatch drops the labels instead of failing.
    is_halved = {"calibration", "evaluation"} == set(context.class_roles)
    may_be_unlabelled = (is_halved and not context.classes) or context.loader.has_custom_scoring
    if isinstance(cause, attach.NoClassFoldersError) and may_be_unlabelled:
        if role == "evaluation":
            log.warning("The folders are not taken as classes. %s", " ".join(str(cause).split()))
        return unlabelled(entries)
    return context.refuse_or_drop(role, entries, cause)


def _complete_or_none(role: str, entries: Split, context: LabelContext) -> Split:
    if stored := label_error(entries):
        return _unusable(role, entries, stored, context)
    rows = (entry for entry in entries if entry.kind == "texts" or entry.table_of)
    missing = [e.origin or f"{e.name}[{e.row}]" for e in rows if e.label is None]
    if not 0 < len(missing) < len(entries):
        return entries
    what = "texts" if entries[0].kind == "texts" else "rows"
    cause = f"{len(missing)} of {len(entries)} {what} have no label: {listing(missing, 3)}"
    error = InputError(f"{cause}.\nAdd their labels, or take them out.")
    return context.refuse_or_drop(role, entries, error)


def _with_stated_names(entries: Split, context: LabelContext) -> Split:
    """Turn a Parquet file's label indices into names, since the model's order may differ."""

    @functools.cache
    def names_in(path: Path) -> tuple[list[str], bool]:
        names = class_names(path) if path.suffix.lower() == ".parquet" else []
        classes = names and (context.classes or context.loader.model_config.classes)
        return names, bool(classes and all(len(classes.find(name)) == 1 for name in names))

    def label_of(entry: Entry) -> Any:
        names, are_known = names_in(entry.path) if entry.row is not None else ([], False)
        if not names or not isinstance(entry.label, int):
            return entry.label
        if entry.label < 0:
            return None  # Test splits mark withheld labels as -1.
        return names[entry.label] if are_known and entry.label < len(names) else entry.label

    return [dataclasses.replace(entry, label=label_of(entry)) for entry in entries]


def _are_folders(entries: Split) -> bool:
    return any(entry.origin.startswith(attach.FOLDER) for entry in entries)


def _model_classes(entries: Split, context: LabelContext) -> Classes | None:
    """Return the model's class list, or ImageNet's, if the labels are names from that list."""
    texts = {entry.label for entry in entries if isinstance(entry.label, str)}
    names = sorted(text for text in texts if whole_number(text) is None)
    config = context.loader.model_config
    classes = config.classes if texts and context.reads_model_config else None
    if not names:
        # A model trained on folders "1", "10", "2" has those numbers as class names, not indices.
        is_named_by_number = classes and _are_folders(entries) and texts <= set(classes.names)
        return classes if is_named_by_number else None
    counts = score_counts(config.outputs)
    for count in counts & {IMAGENET_CLASSES, IMAGENET_CLASSES + 1}:
        classes = imagenet_classes(names, classes, count or 0) or classes
    if not classes or not (unknown := [name for name in names if not classes.find(name)]):
        return classes
    # If the sorted labels abbreviate the model's classes, like IMDB's neg and pos for NEGATIVE and
    # POSITIVE, then numbering them in sorted order is right.
    pairs = zip(map(folded, names), map(folded, classes.names), strict=False)
    are_abbreviated = all(a.startswith(b) or b.startswith(a) for a, b in pairs)
    if are_abbreviated and len(names) == len(classes.names):
        return None
    source = classes.source[0].upper() + classes.source[1:]
    cause = f"{source} has no class {listing(map(repr, unknown), 3)}"
    # A custom metric may only need numbers that tell the labels apart.
    if context.loader.has_custom_scoring or not counts:
        log.warning("%s, so the labels count in sorted order. %s", cause, GIVE_CLASSES)
        return None
    are_unrelated_folders = len(unknown) == len(names) and _are_folders(entries)
    error = attach.NoClassFoldersError if are_unrelated_folders else InputError
    raise error(f"{cause}.\n{GIVE_CLASSES}")


def _data_classes(entries: Split, context: LabelContext) -> Classes | None:
    """Return a class list from the data folder, or else the labels in sorted order."""
    if "evaluation" in context.class_roles:
        attach.warn_of_numbered_folders(entries)
    if (sorted_classes := attach.infer_classes(entries)) is None:
        return None
    names = sorted_classes.names
    counts = score_counts(context.loader.model_config.outputs)
    for listed in context.found_classes:
        indices = [min(listed.find(name), default=-1) for name in names]
        if len(listed.names) == len(names) and -1 not in indices and indices != sorted(indices):
            # The model may follow this list, or sorted order as most models do. Do not guess.
            cause = f"{listed.source} has the classes in another order than the sorted one"
            raise InputError(f"{cause}.\nSet data.classes to a list in the model's order.")
        if -1 not in indices and len(listed.names) in counts:
            return listed
    return sorted_classes


def _check_fit(entries: Split, classes: Classes | None, context: LabelContext) -> None:
    """Refuse labels that the output shapes rule out, so that scoring does not fail much later."""
    counts = score_counts(context.loader.model_config.outputs)
    labels = {entry.label for entry in entries if isinstance(entry.label, str | int)}
    if context.loader.has_custom_scoring or not labels or not counts or None in counts:
        return
    scores = max(count for count in counts if count)
    error = attach.NoClassFoldersError if _are_folders(entries) else InputError
    if classes:
        if (count := len(context.names(classes) or ())) not in counts:
            raise error(
                f"The labels assume {count} classes ({listing(classes.names, 3)}), but the model "
                f"scores {scores}.\n{GIVE_CLASSES} If its first class is a background, set "
                "data.label_offset to 1."
            )
        return
    numbers = [label if isinstance(label, int) else whole_number(label) or 0 for label in labels]
    check_range([number + context.offset for number in numbers], scores, error)


def check_range(indices: list[int], classes: int, error: type[InputError] = InputError) -> None:
    low, high, last = min(indices), max(indices), classes - 1
    if low < 0 or high > last:
        cause = f"The labels run from {low} to {high}, but the model's classes from 0 to {last}"
        raise error(f"{cause}.\nCheck data.classes and data.label_offset.")


def _are_free_text(entries: Split, classes: Classes, context: LabelContext) -> bool:
    """Tell whether labels are free text: no output has one score for each distinct label."""
    outputs = context.loader.model_config.outputs
    if classes.source != attach.SORTED or context.offset or _are_folders(entries) or not outputs:
        return False
    return not score_counts(outputs) & {len(classes.names), None}
