"""Give entries their classes or transcripts: from a table, their list file, or their folders.

Labels are first attached as text. `with_class_indices` then turns class names into indices.
"""

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import LABEL_FILE, SPLIT_NAMES
from ptqflow.data.files.text import folded, read_text, whole_number
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.file_index import FileIndex
from ptqflow.data.labels.file_tables import FileTable, read_file_table
from ptqflow.data.labels.folder_tables import folder_tables
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# An entry's `origin` starts with this if its label is the name of its folder.
FOLDER = "The folder of"
# The `source` of classes whose order is not stated anywhere, and is assumed to be alphabetical.
SORTED = "the sorted labels"
# Matches a one-hot row, several classes, or a class with its score.
NUMBER_LIST = re.compile(r"[\[(][-0-9.,;\s]+[\])]|[0-9.]+([,;\s]+[0-9.]+)+")


class NoClassFoldersError(InputError):
    """The folders cannot be the model's classes. They may stand for cameras, dates or speakers."""


def with_label_text(entries: list[Entry], labels: Path | None) -> list[Entry]:
    """Take labels from the table `labels`, else from the list file, else from class folders."""
    if labels is not None:
        index = FileIndex([(entry.name, position) for position, entry in enumerate(entries)])
        return _from_tables(entries, [(read_file_table(labels, index.__contains__), index)])
    if not any(entry.origin for entry in entries):
        return _from_folders(entries)
    if not any(entry.label for entry in entries):
        return entries
    return _require_all_labels(entries, entries[0].origin.rpartition(", line")[0])


def with_labels_inside(entries: list[Entry], class_lists: list[Classes]) -> list[Entry] | None:
    """Take labels from the tables in the data folder, or return None if they have none.

    Class lists in the folder are appended to `class_lists`.
    """
    if any(entry.origin for entry in entries):
        return None  # The entries come from a list file, which alone decides their labels.
    tables, lists, unrelated = folder_tables(entries)
    class_lists += lists
    if all(_class_folders(entries)):
        # Imagenette has a table of noisy labels beside its class folders.
        tables = [(table, index) for table, index in tables if not _yields_to_folders(table)]
    if not tables:
        if unrelated and not any(_class_folders(entries)):
            raise unrelated[0]
        for error in unrelated:
            log.warning("%s", str(error).partition("\n")[0])
        return None
    labelled = _from_tables(entries, tables)
    # A folder that is named after one of the table's classes must agree with the table.
    names = {folded(entry.label) for entry in labelled if whole_number(entry.label) is None}
    for entry, folder in zip(labelled, _class_folders(entries), strict=True):
        if folded(folder) in names and folded(folder) != folded(entry.label):
            raise InputError(
                f"{entry.origin} labels {entry.name} {entry.label!r}, unlike its folder.\n"
                "Mend one of the two, or name the table in data.evaluation_labels."
            )
    return labelled


def _yields_to_folders(table: FileTable) -> bool:
    """Class folders win over a table with ambiguous columns, unless its name says `labels`."""
    error = table.files[0].label
    if not isinstance(error, InputError) or LABEL_FILE.search(table.path.stem):
        return False
    log.warning("The class folders give the labels. %s", str(error).partition("\n")[0])
    return True


def with_texts_beside(entries: list[Entry]) -> list[Entry] | None:
    """Take each transcript from a file beside its recording: 7.txt for 7.wav."""
    files = [entry.path.with_suffix(".txt") for entry in entries]
    if not any(map(Path.is_file, files)):
        return None
    labelled = [
        dataclasses.replace(entry, label=read_text(file).strip() if file.is_file() else None)
        for entry, file in zip(entries, files, strict=True)
    ]
    return _require_all_labels(labelled, str(files[0].parent))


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
    # A few loose files beside several folders are a mistake. Many mean that there are no classes.
    if len(set(folders)) > 2 and 2 * folders.count("") < len(folders):
        raise NoClassFoldersError(
            f"{entries[folders.index('')].path} lies outside the class folders.\n"
            "Move it into one, or take it out."
        )
    return entries


def infer_classes(entries: list[Entry]) -> Classes | None:
    """Sort the labels' names, as torchvision's ImageFolder does. Numbers need no classes."""
    texts = {entry.label for entry in entries if isinstance(entry.label, str)}
    if all(whole_number(text) is not None for text in texts):
        return None
    return Classes(sorted(texts), SORTED)


def with_class_indices(
    entries: list[Entry], classes: Classes | None, offset: int, context: Iterable[Entry] = ()
) -> list[Entry]:
    """Replace label texts by indices. `context` holds the other splits, see `Classes.indices`."""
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

    indexed = [dataclasses.replace(entry, label=index(entry)) for entry in entries]
    by_file: dict[tuple[Path, int | None], Entry] = {}
    for entry in indexed:
        if (earlier := by_file.setdefault((entry.path, entry.row), entry)).label != entry.label:
            raise InputError(
                f"{entry.origin} gives {entry.name} another label than {earlier.origin}.\n"
                "Keep one of the two."
            )
    return indexed


def refuse_number_lists(origins: Mapping[str, str]) -> None:
    """`origins` maps each label to where it was written."""
    for label, origin in origins.items():
        is_list = NUMBER_LIST.fullmatch(label) and whole_number(label) is None
        if is_list and not origin.startswith(FOLDER):
            raise InputError(
                f"{origin}: {label!r} is a list of numbers.\nGive each file one index or one name."
            )


def warn_of_numbered_folders(entries: list[Entry]) -> None:
    """With no class list, folder 10 may be class 10, or come before folder 2 as it does in text."""
    names = sorted({e.label for e in entries if e.origin.startswith(FOLDER) and e.label})
    numbers = [number for name in names if (number := whole_number(name)) is not None]
    if len(numbers) == len(names) and numbers != sorted(numbers):
        log.warning(
            "Taking the folders' numbers as class indices. torchvision's ImageFolder and Keras "
            "sort them as text (%s). If the model was trained so, list them in that order in "
            "data.classes.",
            listing(names, 4),
        )


def _from_tables(
    entries: list[Entry], tables: list[tuple[FileTable, FileIndex[int]]]
) -> list[Entry]:
    labelled = [dataclasses.replace(entry, label=None) for entry in entries]
    lines = [(line, index) for table, index in tables for line in table.files]
    for line, index in lines:
        if isinstance(line.label, InputError):
            raise line.label
        if line.label is None or (position := index.find(line.name, line.where)) is None:
            continue  # A label file may cover more than this folder.
        earlier = labelled[position]
        if earlier.label not in (None, line.label):
            raise InputError(
                f"{line.where} labels {line.name} {line.label!r}, but {earlier.origin} has "
                f"{earlier.label!r}.\nKeep one of the two."
            )
        labelled[position] = dataclasses.replace(earlier, label=line.label, origin=line.where)
    return _require_all_labels(labelled, listing((table.path for table, _ in tables), 3))


def _require_all_labels(entries: list[Entry], source: str) -> list[Entry]:
    if missing := [entry.name for entry in entries if entry.label is None]:
        raise InputError(
            f"{source} has no label for {len(missing)} of {len(entries)} files: "
            f"{listing(missing, 3)}.\n"
            "Add their labels, or take the files out."
        )
    return entries
