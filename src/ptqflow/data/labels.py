"""Give entries their labels: from a label file, their list file, or their class folders."""

import dataclasses
import logging
from pathlib import Path

from ptqflow.base.errors import InputError, listing
from ptqflow.data.classes import Classes
from ptqflow.data.entries import Entry
from ptqflow.data.tables import FileIndex, read_table
from ptqflow.data.text import whole_number

log = logging.getLogger(__name__)

SPLIT_FOLDERS = frozenset("train training val valid validation test calibration evaluation".split())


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
        dataclasses.replace(entry, label=parts[0], origin=f"The folder of {entry.path}")
        for entry, parts in zip(entries, folders, strict=True)
    ]


def infer_classes(entries: list[Entry]) -> Classes | None:
    """Named classes in sorted order, as torchvision's ImageFolder numbers them."""
    texts = {entry.label for entry in entries if isinstance(entry.label, str)}
    if all(whole_number(text) is not None for text in texts):
        return None
    return Classes(sorted(texts), "the sorted labels")


def with_class_indices(entries: list[Entry], classes: Classes | None, offset: int) -> list[Entry]:
    def index(entry: Entry) -> int | None:
        if entry.label is None:
            return None
        if isinstance(entry.label, str):
            return (classes or Classes([], "data.classes")).index(
                entry.label, entry.origin
            ) + offset
        return int(entry.label) + offset

    return [dataclasses.replace(entry, label=index(entry)) for entry in entries]


def _from_table(entries: list[Entry], path: Path) -> list[Entry]:
    index = FileIndex([(entry.name, position) for position, entry in enumerate(entries)])
    labelled = [dataclasses.replace(entry, label=None) for entry in entries]
    for line in read_table(path, index.__contains__):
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
