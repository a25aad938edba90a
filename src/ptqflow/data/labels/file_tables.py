"""Find and read tables that name sample files, and may give each a class or a transcript."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import SAMPLE_NAME, SAMPLE_SUFFIXES, SOUND_SUFFIXES, SPLIT_NAMES
from ptqflow.data.files.tables import HEADER_SEARCH_ROWS, NotATableError, Row, Table, read_rows
from ptqflow.data.files.text import folded, read_text, whole_number
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.columns import label_column, names_a_label
from ptqflow.data.labels.nearby import IF_LABELS, FileIndex, LabelFile, nearby_files
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

FILE_COLUMN_NAME = re.compile("file|image|path|audio", re.IGNORECASE)
# Names for the column of transcripts, in order of preference.
TRANSCRIPT_NAMES = "transcript transcription label text sentence".split()
# Says whether a cell names one of the data's files.
IsFile = Callable[[str], bool]


class ListedFile(NamedTuple):
    # The table and line, for messages.
    where: str
    name: str
    # An InputError if the labels are ambiguous. It is raised later, and only if they are needed.
    label: str | InputError | None


class FileTable(NamedTuple):
    path: Path
    files: list[ListedFile]
    # True if the header names a label or transcript column, or if a file with no header is named
    # after a split, like val.txt.
    promises_labels: bool


# A table, and an index that maps its file names to positions in the list of entries.
IndexedTable = tuple[FileTable, FileIndex[int]]


class UnrelatedTableError(InputError):
    """The table names none of the data's files."""


def read_file_table(path: Path, is_file: IsFile) -> FileTable:
    rows = [_split_at_space(row, is_file) for row in read_rows(path)]
    position, start = _locate_names(path, rows, is_file)
    table = Table.from_rows(path, rows, start)
    _refuse_audio_offsets(table)
    names, header = table.column(position), list(map(folded, table.header))
    transcripts = [header.index(name) for name in TRANSCRIPT_NAMES if name in header]
    has_transcripts = bool(transcripts) and _suffix(names[0]) in SOUND_SUFFIXES
    others = {n: cells for n, cells in enumerate(table.columns()) if n != position}
    labels: Sequence[str | InputError | None] = [None] * len(names)
    try:
        if table.header and path.stem == "_classes":
            labels = _one_hot_labels(table, position)
        elif has_transcripts:
            table.refuse_extra_cells()
            labels = table.column(transcripts[0])
        elif (label_position := label_column(table, others, position)) is not None:
            labels = table.column(label_position)
    except InputError as error:
        labels = [error] * len(names)
    files = [
        ListedFile(f"{path}, line {row.line}", name, label or None)
        for row, name, label in zip(table.rows, names, labels, strict=True)
    ]
    promises_labels = names_a_label(table.header) if header else path.stem.lower() in SPLIT_NAMES
    return FileTable(path, files, has_transcripts or promises_labels)


def _split_at_space(row: Row, is_file: IsFile) -> Row:
    """Split a line such as `my cat.jpg tabby cat` at the space that ends a known file name."""
    text = row.cells[0]
    if len(row.cells) > 1 or is_file(text):
        return row
    gaps = reversed(list(re.finditer(r"\s+", text)))
    cuts = [[text[: gap.start()].strip('"'), text[gap.end() :]] for gap in gaps] or [[text]]
    return Row(row.line, next((cut for cut in cuts if is_file(cut[0])), cuts[0]))


def _locate_names(path: Path, rows: list[Row], is_file: IsFile) -> tuple[int, int]:
    """Return the position of the column of file names, and the index of its first data row."""
    columns = Table(path, [], rows).columns()
    # A row with line number 0 holds the column names of JSON or Parquet, so it is skipped.
    hits = [
        [n for n, cell in enumerate(cells) if cell and rows[n].line and is_file(cell)]
        for cells in columns
    ]
    if not any(hits):
        sample = listing((repr(row.cells[0]) for row in rows), 3) or "nothing"
        cause = f"{path} names none of the data's files; it lists {sample}."
        raise UnrelatedTableError(f"{cause}\nName files relative to it or the data folder.")

    def rank(position: int) -> tuple[int, bool, int]:
        # Prefer cells with an extension: a bare `0` matches 0.png, but may be a label or an index.
        cells, matched = columns[position], hits[position]
        with_extension = sum(_suffix(cells[n])[1:2].isalpha() for n in matched)
        return with_extension, bool(matched and FILE_COLUMN_NAME.search(cells[0])), len(matched)

    position = max(range(len(columns)), key=rank)
    names, start = columns[position], hits[position][0]
    # An earlier row with a file extension is data too: it names a file that is missing.
    suffixes = {_suffix(names[start]), *SAMPLE_SUFFIXES} - {""}
    has_extensions = bool(_suffix(names[start]))
    start = next((n for n in range(start) if _suffix(names[n]) in suffixes), start)
    if not has_extensions:
        # With no extensions to go by, treat every row below the header, if any, as data.
        above = range(min(start, HEADER_SEARCH_ROWS))
        headers = [n for n in above if names[n] and names_a_label(rows[n].cells)]
        start = headers[-1] + 1 if headers else start
    return position, start


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _one_hot_labels(table: Table, file_position: int) -> list[str]:
    """Read the labels from Roboflow's _classes.csv, which has a 0/1 column for each class."""
    labels = []
    for line, cells in table.rows:
        marked = [n for n, cell in enumerate(cells) if cell and whole_number(cell) != 0]
        names = [table.header[n] for n in marked if n != file_position]
        if len(names) != 1:
            cause = f"{table.path}, line {line} marks {len(names)} classes, but top-1 needs one."
            raise InputError(f"{cause}\nKeep images that have one, or use a custom metric.")
        labels += names
    return labels


def _refuse_audio_offsets(table: Table) -> None:
    """Refuse a NeMo manifest with offsets, whose rows stand for only a piece of a recording."""
    if "offset" in table.header and "duration" in table.header:
        for row, offset in zip(table.rows, table.column(table.header.index("offset")), strict=True):
            if offset.strip("0."):
                cause = f"{table.path}, line {row.line} has an `offset`, which is not supported."
                raise InputError(f"{cause}\nSave each utterance as a file of its own.")


def folder_tables(
    entries: list[Entry], class_lists: list[Classes], has_class_folders: bool
) -> tuple[list[IndexedTable], list[InputError]]:
    """Return the data folder's label tables, and errors for label files that name no sample.

    A file that turns out to list the classes is appended to `class_lists` instead.
    """
    tables, unrelated, indices = [], list[InputError](), dict[int, FileIndex[int]]()
    for file in nearby_files(entries):
        file.check_format()
        # Files of one folder share their samples. Hashing those for each file would be quadratic.
        if id(file.samples) not in indices:
            indices[id(file.samples)] = FileIndex(file.samples)
        index = indices[id(file.samples)]
        try:
            if file.path.name.startswith("_annotations"):
                raise NotATableError  # Roboflow gives this name to boxes, in any format.
            table = read_file_table(file.path, index.__contains__)
        except InputError as error:
            if classes := _as_class_list(file):
                class_lists.append(classes)
            elif not file.has_label_name:
                if not isinstance(error, UnrelatedTableError | NotATableError):
                    log.warning("%s gives no labels: %s", file.path, str(error).partition("\n")[0])
            elif isinstance(error, UnrelatedTableError):
                unrelated.append(error)
            elif isinstance(error, NotATableError):
                log.warning("%s has no label for each file, and goes unused.", file.path)
            else:
                raise
            continue
        if _may_be_class_list(table, file) and (classes := _as_class_list(file)):
            class_lists.append(classes)
        elif _holds_labels(table, file):
            label = table.files[0].label
            # If the label column is ambiguous, as in Imagenette's table, use the class folders.
            if has_class_folders and isinstance(label, InputError) and not file.has_label_name:
                log.warning("The class folders give the labels. %s", str(label).partition("\n")[0])
            else:
                tables.append((table, index))
    return tables, unrelated


def _holds_labels(table: FileTable, file: LabelFile) -> bool:
    """Tell by its name or header whether a table has labels, and not, say, sizes or authors."""
    stem = file.path.stem.lower()
    if file.has_label_name and stem != "metadata" and "manifest" not in stem:
        return True
    if all(listed.label is None for listed in table.files):
        return False
    if table.promises_labels:
        return True
    log.warning("%s names the data's files, but has no column `label`. %s", file.path, IF_LABELS)
    return False


def _may_be_class_list(table: FileTable, file: LabelFile) -> bool:
    """Detect a class list such as `0 cat`, `1 dog`, which looks like labels for 0.jpg and 1.jpg."""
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
