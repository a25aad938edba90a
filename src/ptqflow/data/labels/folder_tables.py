"""Which of the tables in a data folder give classes or transcripts."""

import logging
from typing import NamedTuple

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import SAMPLE_NAME, SPLIT_NAMES
from ptqflow.data.files.rows import NoRowsError
from ptqflow.data.files.text import read_text
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.file_tables import FileIndex, Table, UnrelatedTableError, read_table
from ptqflow.data.labels.nearby import Nearby, nearby_files
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)


class FolderTables(NamedTuple):
    # Each with the index that finds a sample's place in the list.
    tables: list[tuple[Table, FileIndex[int]]]
    class_lists: list[Classes]
    # For files that are named as labels are, and name none of the samples.
    unrelated: list[InputError]


def folder_tables(entries: list[Entry]) -> FolderTables:
    found, indices = FolderTables([], [], []), dict[int, FileIndex[int]]()
    for nearby in nearby_files(entries):
        file = nearby.file
        if id(nearby.samples) not in indices:
            indices[id(nearby.samples)] = FileIndex(nearby.samples)
        index = indices[id(nearby.samples)]
        nearby.check_format()
        try:
            if file.name.startswith("_annotations"):
                raise NoRowsError  # Roboflow's name for boxes, in any format.
            table = read_table(file, index.__contains__)
        except InputError as error:
            _sort_out(nearby, error, found)
        else:
            if _numbers_classes(table, nearby) and (classes := _as_class_list(nearby)):
                found.class_lists.append(classes)
            elif _gives_labels(table, nearby):
                found.tables.append((table, index))
    return found


def _sort_out(nearby: Nearby, error: InputError, found: FolderTables) -> None:
    """For a file that is no table of these samples."""
    file = nearby.file
    if classes := _as_class_list(nearby):
        found.class_lists.append(classes)
    elif not isinstance(error, UnrelatedTableError | NoRowsError):
        if nearby.is_named:
            raise error
        log.warning("%s gives no labels: %s", file, str(error).partition("\n")[0])
    elif nearby.is_named and isinstance(error, NoRowsError):
        log.warning("%s has no class or transcript for each file, and goes unused.", file)
    elif nearby.is_named:
        found.unrelated.append(error)


def _gives_labels(table: Table, nearby: Nearby) -> bool:
    """A table may as well hold each file's size or author, so something must say `label`."""
    stem = nearby.file.stem.lower()
    if nearby.is_named and stem != "metadata" and "manifest" not in stem:
        return True
    if all(line.label is None for line in table.lines):
        return False
    if table.has_label_heading:
        return True
    if stem in SPLIT_NAMES and table.has_label_heading is None:
        return True
    log.warning(
        "%s names the data's files, but has no column `label`. If it holds their labels, name it "
        "in data.evaluation_labels.",
        nearby.file,
    )
    return False


def _numbers_classes(table: Table, nearby: Nearby) -> bool:
    """A class list of `0 cat` and `1 dog` also reads as a table for 0.jpg and 1.jpg."""
    labels = {line.label for line in table.lines}
    are_numbers = all(line.file.isdigit() for line in table.lines)
    return are_numbers and len(labels) == len(table.lines) < len(nearby.samples)


def _as_class_list(nearby: Nearby) -> Classes | None:
    file = nearby.file
    is_likely = "class" in file.stem.lower() or file.suffix.lower() in (".txt", ".json")
    if not (nearby.is_named and is_likely) or file.suffix.lower() == ".parquet":
        return None
    try:
        if SAMPLE_NAME.search(read_text(file)):
            return None
        classes = Classes.read(file)
    except InputError:
        return None
    # Where most lines repeat, they are the samples' labels, without the files' names.
    return classes if 2 * len(set(classes.names)) > len(classes.names) else None
