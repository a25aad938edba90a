"""Attach class names or transcripts to entries, and then turn the class names into indices."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ptqflow.data.entries import Entry, with_labels
from ptqflow.data.files.folders import SPLIT_NAMES
from ptqflow.data.files.text import folded, read_text, whole_number
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.file_tables import IndexedTable, folder_tables, read_file_table
from ptqflow.data.labels.nearby import FileIndex, require_all
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# An entry's `origin` starts with this if its label is the name of its folder.
FOLDER = "The folder of"
# The value of `Classes.source` when no file gives the class order, so the labels are sorted.
SORTED = "the sorted labels"
# Matches a one-hot row, several classes, or a class with its score.
NUMBER_LIST = re.compile(r"[\[(][-0-9.,;\s]+[\])]|[0-9.]+([,;\s]+[0-9.]+)+")


class NoClassFoldersError(InputError):
    """The subfolders are not classes. They may group the files by camera, date or speaker."""


def with_label_text(entries: list[Entry], labels: Path | None) -> list[Entry]:
    """Take labels from the table `labels`. Without one, use the sample list or folder names."""
    if labels is not None:
        index = FileIndex([(entry.name, position) for position, entry in enumerate(entries)])
        return _from_tables(entries, [(read_file_table(labels, index.__contains__), index)])
    if not any(entry.origin for entry in entries):
        return _from_folders(entries)
    if any(listed := [entry.label for entry in entries]):
        require_all(entries, listed, f"{entries[0].origin.rpartition(', line')[0]} has no label")
    return entries


def with_labels_inside(entries: list[Entry], class_lists: list[Classes]) -> list[Entry] | None:
    """Take labels from the data folder's tables, and add its class lists to `class_lists`."""
    if any(entry.origin for entry in entries):
        return None  # Entries from a sample list take their labels only from that list.
    folders = _class_folders(entries)
    tables, unrelated = folder_tables(entries, class_lists, has_class_folders=all(folders))
    if not tables:
        if unrelated and not any(folders):
            raise unrelated[0]
        for error in unrelated:
            log.warning("%s", str(error).partition("\n")[0])
        return None
    labelled = _from_tables(entries, tables)
    # If a file's folder is named after a class, the table must give the file that class.
    names = {folded(entry.label) for entry in labelled if whole_number(entry.label) is None}
    for entry, folder in zip(labelled, folders, strict=True):
        if folded(folder) in names and folded(folder) != folded(entry.label):
            cause = f"{entry.origin} labels {entry.name} {entry.label!r}, unlike its folder."
            raise InputError(f"{cause}\nMend one, or name the table in data.evaluation_labels.")
    return labelled


def with_texts_beside(entries: list[Entry]) -> list[Entry] | None:
    """Take each transcript from a file beside its recording: 7.txt for 7.wav."""
    files = [entry.path.with_suffix(".txt") for entry in entries]
    if not any(map(Path.is_file, files)):
        return None
    texts = [read_text(file).strip() if file.is_file() else None for file in files]
    return with_labels(entries, require_all(entries, texts, f"{files[0].parent} has no label"))


def _class_folders(entries: list[Entry]) -> list[str]:
    """Return the name of each entry's class folder, or "" for a file outside them."""
    folders = [entry.name.split("/")[:-1] for entry in entries]
    # Folders that all files share, or that name a split, are not classes.
    while all(folders) and (
        len(tops := {parts[0].lower() for parts in folders}) == 1 or tops <= SPLIT_NAMES
    ):
        folders = [parts[1:] for parts in folders]
    return [parts[0] if parts else "" for parts in folders]


def _from_folders(entries: list[Entry]) -> list[Entry]:
    folders = _class_folders(entries)
    if all(folders):
        return [
            dataclasses.replace(entry, label=folder, origin=f"{FOLDER} {entry.path}")
            for entry, folder in zip(entries, folders, strict=True)
        ]
    # A few files outside the class folders are a mistake. If most are outside, there are no labels.
    if len(set(folders)) > 2 and 2 * folders.count("") < len(folders):
        cause = f"{entries[folders.index('')].path} lies outside the class folders."
        raise NoClassFoldersError(f"{cause}\nMove it into one, or take it out.")
    return entries


def infer_classes(entries: list[Entry]) -> Classes | None:
    """Sort the label names as torchvision's ImageFolder does. Return None if all are numbers."""
    texts = {entry.label for entry in entries if isinstance(entry.label, str)}
    return Classes(sorted(texts), SORTED) if None in map(whole_number, texts) else None


def with_class_indices(
    entries: list[Entry], classes: Classes | None, offset: int, context: Iterable[Entry] = ()
) -> list[Entry]:
    """Replace class names by indices, and add `offset`.

    `context` holds the other splits' entries, so that a label such as "1" means the same in all.
    """
    origins: dict[str, str] = {}
    for entry in entries:
        if isinstance(entry.label, InputError):
            raise entry.label
        if isinstance(entry.label, str):
            origins.setdefault(entry.label, entry.origin)
    if not classes or classes.source == SORTED:
        refuse_number_lists(origins)
    others = (entry.label for entry in context if origins and isinstance(entry.label, str))
    indices = (classes or Classes([], "data.classes")).indices(origins, others)

    def index(entry: Entry) -> Any:
        label = indices[entry.label] if isinstance(entry.label, str) else entry.label
        return label + offset if offset and isinstance(label, int | float) else label

    indexed = with_labels(entries, map(index, entries))
    by_file: dict[tuple[Path, int | None], Entry] = {}
    for entry in indexed:
        if (earlier := by_file.setdefault((entry.path, entry.row), entry)).label != entry.label:
            cause = f"{entry.origin} gives {entry.name} another label than {earlier.origin}."
            raise InputError(f"{cause}\nKeep one of the two.")
    return indexed


def refuse_number_lists(origins: Mapping[str, str]) -> None:
    for label, origin in origins.items():
        is_list = NUMBER_LIST.fullmatch(label) and whole_number(label) is None
        if is_list and not origin.startswith(FOLDER):
            raise InputError(f"{origin}: {label!r} is a list of numbers.\nGive one index or name.")


def warn_of_numbered_folders(entries: list[Entry]) -> None:
    """Warn that folder "10" is taken as class 10, though training may have sorted it before "2"."""
    names = sorted({e.label for e in entries if e.origin.startswith(FOLDER) and e.label})
    numbers = [number for name in names if (number := whole_number(name)) is not None]
    if len(numbers) == len(names) and numbers != sorted(numbers):
        risk = f"torchvision's ImageFolder and Keras sort them as text ({listing(names, 4)})."
        cure = "If the model was trained so, list them in that order in data.classes."
        log.warning("Taking the folders' numbers as class indices. %s %s", risk, cure)


def _from_tables(entries: list[Entry], tables: list[IndexedTable]) -> list[Entry]:
    labelled = [dataclasses.replace(entry, label=None) for entry in entries]
    lines = [(line, index) for table, index in tables for line in table.files]
    for line, index in lines:
        if isinstance(line.label, InputError):
            raise line.label
        if line.label is None or (position := index.find(line.name, line.where)) is None:
            continue  # A label file may cover more than this folder.
        earlier = labelled[position]
        if earlier.label not in (None, line.label):
            cause = f"{line.where} labels {line.name} {line.label!r}, unlike {earlier.origin}."
            raise InputError(f"{cause}\nKeep one of the two.")
        labelled[position] = dataclasses.replace(earlier, label=line.label, origin=line.where)
    source = listing((table.path for table, _ in tables), 3)
    require_all(entries, [entry.label for entry in labelled], f"{source} has no label")
    return labelled
