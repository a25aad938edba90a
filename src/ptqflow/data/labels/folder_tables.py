"""Sort the tables in a data folder into label tables, class lists and unrelated files."""

import functools
import logging
from typing import NamedTuple

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import SAMPLE_NAME, SPLIT_NAMES
from ptqflow.data.files.tables import NotATableError
from ptqflow.data.files.text import read_text
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.file_index import FileIndex
from ptqflow.data.labels.file_tables import FileTable, UnrelatedTableError, read_file_table
from ptqflow.data.labels.nearby import LabelFile, nearby_files
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)


class FolderTables(NamedTuple):
    # Each table has an index from its file names to positions among the entries.
    tables: list[tuple[FileTable, FileIndex[int]]]
    class_lists: list[Classes]
    # An error for each file that is named like a label file, but lists none of the samples.
    unrelated: list[InputError]


def folder_tables(entries: list[Entry]) -> FolderTables:
    result, index_of = FolderTables([], [], []), functools.cache(FileIndex[int])
    for file in nearby_files(entries):
        file.check_format()
        index = index_of(file.samples)
        try:
            if file.path.name.startswith("_annotations"):
                raise NotATableError  # Roboflow gives this name to boxes, in any format.
            table = read_file_table(file.path, index.__contains__)
        except InputError as error:
            if classes := _as_class_list(file):
                result.class_lists.append(classes)
            elif not isinstance(error, UnrelatedTableError):
                _report_unreadable(file, error)
            elif file.has_label_name:
                result.unrelated.append(error)
            continue
        if _may_number_classes(table, file) and (classes := _as_class_list(file)):
            result.class_lists.append(classes)
        elif _holds_labels(table, file):
            result.tables.append((table, index))
    return result


def _report_unreadable(file: LabelFile, error: InputError) -> None:
    if isinstance(error, NotATableError):
        if file.has_label_name:
            log.warning("%s has no class or transcript for each file, and goes unused.", file.path)
    elif file.has_label_name:
        raise error
    else:
        log.warning("%s gives no labels: %s", file.path, str(error).partition("\n")[0])


def _holds_labels(table: FileTable, file: LabelFile) -> bool:
    """A table may as well list sizes or authors, so its name or its header must say `label`."""
    stem = file.path.stem.lower()
    if file.has_label_name and stem != "metadata" and "manifest" not in stem:
        return True
    if all(listed.label is None for listed in table.files):
        return False
    if table.has_label_header or (stem in SPLIT_NAMES and not table.has_header):
        return True
    log.warning(
        "%s names the data's files, but has no column `label`. If it holds their labels, name it "
        "in data.evaluation_labels.",
        file.path,
    )
    return False


def _may_number_classes(table: FileTable, file: LabelFile) -> bool:
    """The class list `0 cat`, `1 dog` also reads as labels for 0.jpg and 1.jpg."""
    labels = {listed.label for listed in table.files}
    are_numbers = all(listed.name.isdigit() for listed in table.files)
    return are_numbers and len(labels) == len(table.files) < len(file.samples)


def _as_class_list(file: LabelFile) -> Classes | None:
    suffix = file.path.suffix.lower()
    is_likely = "class" in file.path.stem.lower() or suffix in (".txt", ".json")
    if not (file.has_label_name and is_likely) or suffix == ".parquet":
        return None
    try:
        if SAMPLE_NAME.search(read_text(file.path)):
            return None
        classes = Classes.read(file.path)
    except InputError:
        return None
    # If most lines repeat, they are the samples' labels in order, and not a list of classes.
    return classes if 2 * len(set(classes.names)) > len(classes.names) else None
