"""Give entries their labels: from a label file, their list file, or their class folders."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptqflow.base.errors import InputError, listing
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.tables import FileIndex, read_table
from ptqflow.data.text import whole_number

if TYPE_CHECKING:
    from ptqflow.data.entries import Entry

log = logging.getLogger(__name__)

SPLIT_FOLDERS = frozenset("train training val valid validation test calibration evaluation".split())
FOLDER, SORTED = "The folder of", "the sorted labels"
# One-hot rows, several classes, and a class with its score.
NUMBER_LIST = re.compile(r"[\[(][-0-9.,;\s]+[\])]|[0-9.]+([,;\s]+[0-9.]+)+")


def with_label_text(entries: list[Entry], labels: Path | None) -> list[Entry]:
    """Each entry's label as it is written, or None for all if the data has none."""
    if labels is not None:
        return _from_table(entries, labels)
    if any(entry.origin for entry in entries):
        return (
            _complete(entries, entries[0].origin.rpartition(",")[0])
            if any(e.label for e in entries)
            else entries
        )
    folders = [entry.name.split("/")[:-1] for entry in entries]
    # Folders that all files share, or that name a split, are not classes.
    while all(folders) and (
        len(tops := {parts[0].lower() for parts in folders}) == 1 or tops <= SPLIT_FOLDERS
    ):
        folders = [parts[1:] for parts in folders]
    if not all(folders):
        if any(folders):
            loose = entries[folders.index([])].path
            log.warning("%s lies outside the class folders, so they give no labels.", loose)
        return entries
    return [
        dataclasses.replace(entry, label=parts[0], origin=f"{FOLDER} {entry.path}")
        for entry, parts in zip(entries, folders, strict=True)
    ]


def infer_classes(entries: list[Entry]) -> Classes | None:
    """Named classes in sorted order, as torchvision's ImageFolder numbers them."""
    texts = {entry.label for entry in entries if isinstance(entry.label, str)}
    if all(whole_number(text) is not None for text in texts):
        return None
    return Classes(sorted(texts), SORTED)


def with_class_indices(
    entries: list[Entry], classes: Classes | None, offset: int, context: Iterable[Entry] = ()
) -> list[Entry]:
    """`context` is more of the same data, which may show what a number in a label means."""
    origins: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry.label, InputError):
            raise entry.label
        if isinstance(entry.label, str):
            origins.setdefault(entry.label, entry.origin)
    if not classes or classes.source == SORTED:
        refuse_number_lists(origins)
    others = (entry.label for entry in context if isinstance(entry.label, str))
    indices = (classes or Classes([], "data.classes")).indices(origins, others)

    def index(entry: Entry) -> Any:
        label = indices[entry.label] if isinstance(entry.label, str) else entry.label
        return label + offset if offset and isinstance(label, int | float) else label

    indexed = [dataclasses.replace(entry, label=index(entry)) for entry in entries]
    by_file: dict[tuple[Path, int | None], Entry] = {}
    for entry in indexed:
        if (former := by_file.setdefault((entry.path, entry.row), entry)).label != entry.label:
            raise InputError(
                f"{entry.origin} gives {entry.name} another label than {former.origin}.\n"
                "Keep one of the two."
            )
    return indexed


def refuse_number_lists(origins: Mapping[str, str]) -> None:
    """By label: where it stands."""
    for label, origin in origins.items():
        is_list = NUMBER_LIST.fullmatch(label) and whole_number(label) is None
        if is_list and not origin.startswith(FOLDER):
            raise InputError(
                f"{origin}: {label!r} is a list of numbers.\nGive each file one index or one name."
            )


def warn_of_numbered_folders(entries: list[Entry]) -> None:
    """With no class list, nothing says whether such folders are indices or were sorted as text."""
    names = sorted({e.label for e in entries if e.origin.startswith(FOLDER) and e.label})
    numbers = [number for name in names if (number := whole_number(name)) is not None]
    if len(numbers) == len(names) and numbers != sorted(numbers):
        log.warning(
            "Taking the folders' numbers as class indices. torchvision's ImageFolder and Keras "
            "sort them as text (%s). If the model was trained so, list them in that order in "
            "data.classes.",
            listing(names, 4),
        )


def _from_table(entries: list[Entry], path: Path) -> list[Entry]:
    index = FileIndex([(entry.name, position) for position, entry in enumerate(entries)])
    labelled = [dataclasses.replace(entry, label=None) for entry in entries]
    for line in read_table(path, index.__contains__):
        if isinstance(line.label, InputError):
            raise line.label
        if (position := index.find(line.file, line.where)) is None:
            continue  # A label file may cover more than this folder.
        former = labelled[position]
        if former.label not in (None, line.label):
            raise InputError(
                f"{line.where} labels {line.file} {line.label!r}, but {former.origin} has "
                f"{former.label!r}.\nKeep one of the two."
            )
        labelled[position] = dataclasses.replace(former, label=line.label, origin=line.where)
    return _complete(labelled, str(path))


def _complete(entries: list[Entry], source: str) -> list[Entry]:
    if missing := [entry.name for entry in entries if entry.label is None]:
        raise InputError(
            f"{source} has no label for {len(missing)} of {len(entries)} files: "
            f"{listing(missing, 3)}.\n"
            "Add their labels, or take the files out."
        )
    return entries
