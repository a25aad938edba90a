"""Turn a classifier's labels into the indices of its scores, or refuse them before any work."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from ptqflow.data.entries import Entry
from ptqflow.data.files.parquet import class_names
from ptqflow.data.files.text import folded, whole_number
from ptqflow.data.labels import attach
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.public_datasets import IMAGENET_CLASSES, imagenet_classes
from ptqflow.graph.signature import Port
from ptqflow.tasks.task import LabelContext, Splits, unlabelled
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

GIVE_CLASSES = (
    "Set data.classes to a file of all the model's classes, as the labels spell them: one a line, "
    "in the model's order and with no title."
)


def settle_classes(splits: Splits, labelling: LabelContext) -> tuple[Splits, list[str] | None]:
    """Names become indices, but for a table's texts that cannot be the model's classes."""
    splits = {role: _with_stated_names(own, labelling) for role, own in splits.items()}
    splits = {role: _whole_or_none(role, own, labelling) for role, own in splits.items()}
    telling = [entry for role in labelling.telling for entry in splits[role]]
    classes, model_config = labelling.classes, labelling.loader.model_config
    try:
        if classes is None and (classes := _model_classes(telling, labelling)):
            # These are by the model's own indices already.
            labelling = dataclasses.replace(labelling, offset=0)
        classes = classes or _data_classes(telling, labelling)
        _check_fit(telling, classes, labelling)
    except InputError as error:
        return {role: _unusable(role, own, error, labelling) for role, own in splits.items()}, None
    if (
        classes
        and classes.source == attach.SORTED
        and not _could_be_classes(telling, classes, labelling)
    ):
        return splits, None
    settled = {}
    for role, entries in splits.items():
        try:
            settled[role] = attach.with_class_indices(entries, classes, labelling.offset, telling)
        except InputError as error:
            settled[role] = labelling.refuse_or_drop(role, entries, error)
    if classes is None and labelling.reads_model_config and model_config.classes:
        return settled, model_config.classes.names
    return settled, labelling.names(classes)


def score_counts(outputs: list[Port]) -> set[int | None]:
    """The lengths of the outputs that could be a row of class scores. None for a free one."""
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


def _unusable(
    role: str, entries: list[Entry], cause: InputError, labelling: LabelContext
) -> list[Entry]:
    """Who names no evaluation data may only want to calibrate, whatever the folders are."""
    if all(entry.label is None for entry in entries):
        return entries
    is_halved = {"calibration", "evaluation"} == set(labelling.telling)
    is_open = (is_halved and not labelling.classes) or labelling.loader.has_custom_scoring
    if isinstance(cause, attach.NoClassFoldersError) and is_open:
        if role == "evaluation":
            log.warning("The folders are not taken as classes. %s", " ".join(str(cause).split()))
        return unlabelled(entries)
    return labelling.refuse_or_drop(role, entries, cause)


def _whole_or_none(role: str, entries: list[Entry], labelling: LabelContext) -> list[Entry]:
    if cause := next((e.label for e in entries if isinstance(e.label, InputError)), None):
        return _unusable(role, entries, cause, labelling)
    rows = (entry for entry in entries if entry.kind == "texts" or entry.table_of)
    missing = [e.origin or f"{e.name}[{e.row}]" for e in rows if e.label is None]
    if not 0 < len(missing) < len(entries):
        return entries
    what = "texts" if entries[0].kind == "texts" else "rows"
    cause = InputError(
        f"{len(missing)} of {len(entries)} {what} have no label: {listing(missing, 3)}.\n"
        "Add their labels, or take them out."
    )
    return labelling.refuse_or_drop(role, entries, cause)


def _with_stated_names(entries: list[Entry], labelling: LabelContext) -> list[Entry]:
    """Hugging Face's Parquet files name their classes, whose order may not be the model's."""

    @functools.cache
    def names_in(path: Path) -> tuple[list[str], bool]:
        names = class_names(path) if path.suffix.lower() == ".parquet" else []
        own = names and (labelling.classes or labelling.loader.model_config.classes)
        return names, bool(own and all(len(own.find(name)) == 1 for name in names))

    def label_of(entry: Entry) -> Any:
        names, are_known = names_in(entry.path) if entry.row is not None else ([], False)
        if not names or not isinstance(entry.label, int):
            return entry.label
        if entry.label < 0:
            return None  # As in test splits, whose labels are held back.
        return names[entry.label] if are_known and entry.label < len(names) else entry.label

    if all(entry.path.suffix.lower() != ".parquet" for entry in entries):
        return entries
    return [dataclasses.replace(entry, label=label_of(entry)) for entry in entries]


def _are_folders(entries: list[Entry]) -> bool:
    return any(entry.origin.startswith(attach.FOLDER) for entry in entries)


def _model_classes(entries: list[Entry], labelling: LabelContext) -> Classes | None:
    """ImageNet's or the model's own, where the labels are their names."""
    texts = {entry.label for entry in entries if isinstance(entry.label, str)}
    names = sorted(text for text in texts if whole_number(text) is None)
    model_config = labelling.loader.model_config
    own = model_config.classes if texts and labelling.reads_model_config else None
    if not names:
        # A model that was trained on numbered folders has those numbers as its classes' names.
        return own if own and _are_folders(entries) and texts <= set(own.names) else None
    counts = score_counts(model_config.outputs)
    for count in counts & {IMAGENET_CLASSES, IMAGENET_CLASSES + 1}:
        own = imagenet_classes(names, own, count or 0) or own
    if not own or not (unknown := [name for name in names if not own.find(name)]):
        return own
    # As IMDB's neg and pos are for NEGATIVE and POSITIVE.
    pairs = zip(map(folded, names), map(folded, own.names), strict=False)
    if len(names) == len(own.names) and all(a.startswith(b) or b.startswith(a) for a, b in pairs):
        return None
    cause = f"{own.source[0].upper()}{own.source[1:]} has no class {listing(map(repr, unknown), 3)}"
    # A user's own metric may need no more than numbers that tell the labels apart.
    if labelling.loader.has_custom_scoring or not counts:
        log.warning("%s, so the labels count in sorted order. %s", cause, GIVE_CLASSES)
        return None
    are_others = len(unknown) == len(names) and _are_folders(entries)
    raise (attach.NoClassFoldersError if are_others else InputError)(f"{cause}.\n{GIVE_CLASSES}")


def _data_classes(entries: list[Entry], labelling: LabelContext) -> Classes | None:
    """A class list in the data folder, or else the labels in sorted order."""
    if labelling.telling != labelling.optional:
        attach.warn_of_numbered_folders(entries)
    if (sorted_classes := attach.infer_classes(entries)) is None:
        return None
    names = sorted_classes.names
    for listed in labelling.found:
        places = [min(listed.find(name), default=-1) for name in names]
        if len(listed.names) == len(names) and -1 not in places and places != sorted(places):
            raise InputError(
                f"{listed.source} has the classes in another order than the sorted one, in which "
                "most models are trained.\nSet data.classes to a list in the model's order."
            )
        if -1 not in places and len(listed.names) in score_counts(
            labelling.loader.model_config.outputs
        ):
            return listed
    return sorted_classes


def _check_fit(entries: list[Entry], classes: Classes | None, labelling: LabelContext) -> None:
    """What scoring would refuse after all the work, where the model's outputs show it now."""
    counts = score_counts(labelling.loader.model_config.outputs)
    labels = {entry.label for entry in entries if isinstance(entry.label, str | int)}
    if labelling.loader.has_custom_scoring or not labels or not counts or None in counts:
        return
    scores = max(count for count in counts if count)
    error = attach.NoClassFoldersError if _are_folders(entries) else InputError
    if classes:
        if (count := len(labelling.names(classes) or ())) not in counts:
            raise error(
                f"The labels assume {count} classes ({listing(classes.names, 3)}), but the model "
                f"scores {scores}.\n{GIVE_CLASSES} If its first class is a background, set "
                "data.label_offset to 1."
            )
        return
    numbers = [own if isinstance(own, int) else whole_number(own) or 0 for own in labels]
    low, high = min(numbers) + labelling.offset, max(numbers) + labelling.offset
    if not 0 <= low <= high < scores:
        raise error(
            f"The labels run from {low} to {high}, but the model's classes from 0 to "
            f"{scores - 1}.\nCheck data.classes and data.label_offset."
        )


def _could_be_classes(entries: list[Entry], classes: Classes, labelling: LabelContext) -> bool:
    outputs = labelling.loader.model_config.outputs
    if labelling.offset or _are_folders(entries) or not outputs:
        return True
    return bool(score_counts(outputs) & {len(classes.names), None})
