"""Read a table that names sample files, and may give each a class or a transcript."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ptqflow.data.files.folders import SAMPLE_SUFFIXES, SOUND_SUFFIXES
from ptqflow.data.files.tables import HEADER_SEARCH_ROWS, Row, Table, read_rows
from ptqflow.data.files.text import folded, whole_number
from ptqflow.data.labels.columns import label_column, names_a_label
from ptqflow.utils.errors import InputError, listing

FILE_COLUMN_NAME = re.compile("file|image|path|audio", re.IGNORECASE)
# In order of preference.
TRANSCRIPT_NAMES = "transcript transcription label text sentence".split()

# Says whether a cell names one of the data's files.
IsFile = Callable[[str], bool]


class ListedFile(NamedTuple):
    # The table and line, for messages.
    where: str
    name: str
    # An InputError if the labels are ambiguous. It is raised only where labels are needed.
    label: str | InputError | None


class FileTable(NamedTuple):
    path: Path
    files: list[ListedFile]
    has_header: bool
    # Whether the header names a column of classes or transcripts.
    has_label_header: bool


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
    labels: Sequence[str | InputError | None]
    try:
        if table.header and path.stem == "_classes":
            labels = _one_hot_labels(table, position)
        else:
            labels = _labels(table, position, transcripts[0] if has_transcripts else None)
    except InputError as error:
        labels = [error] * len(names)
    files = [
        ListedFile(f"{path}, line {row.line}", name, label)
        for row, name, label in zip(table.rows, names, labels, strict=True)
    ]
    return FileTable(path, files, bool(header), has_transcripts or names_a_label(table.header))


def _split_at_space(row: Row, is_file: IsFile) -> Row:
    """Split a line `name label` that has no delimiter. Both halves may hold spaces."""
    text = row.cells[0]
    if len(row.cells) > 1 or is_file(text):
        return row
    gaps = reversed(list(re.finditer(r"\s+", text)))
    cuts = [[text[: gap.start()].strip('"'), text[gap.end() :]] for gap in gaps] or [[text]]
    return Row(row.line, next((cut for cut in cuts if is_file(cut[0])), cuts[0]))


def _locate_names(path: Path, rows: list[Row], is_file: IsFile) -> tuple[int, int]:
    """Return the position of the column of file names, and the index of its first data row."""
    columns = Table(path, [], rows).columns()
    # Line 0 holds the keys of JSON or Parquet, which are never file names.
    hits = [
        [n for n, cell in enumerate(cells) if cell and rows[n].line and is_file(cell)]
        for cells in columns
    ]
    if not any(hits):
        sample = listing((repr(row.cells[0]) for row in rows), 3) or "nothing"
        raise UnrelatedTableError(
            f"{path} names none of the data's files; it lists {sample}.\n"
            "Write a file's name on each line, relative to the list or to the data folder."
        )

    def rank(position: int) -> tuple[int, bool, int]:
        # Row numbers and labels also match files called 0.png and 1.png, so extensions come first.
        cells, matched = columns[position], hits[position]
        with_extension = sum(_suffix(cells[n])[1:2].isalpha() for n in matched)
        return with_extension, bool(matched and FILE_COLUMN_NAME.search(cells[0])), len(matched)

    position = max(range(len(columns)), key=rank)
    names, start = columns[position], hits[position][0]
    # Rows above the first match are data too, if their files are missing or in another folder.
    suffixes = {_suffix(names[start]), *SAMPLE_SUFFIXES} - {""}
    has_extensions = bool(_suffix(names[start]))
    start = next((n for n in range(start) if _suffix(names[n]) in suffixes), start)
    if not has_extensions:
        # Such rows cannot be told from a title, so the header must mark where the data starts.
        above = range(min(start, HEADER_SEARCH_ROWS))
        headers = [n for n in above if names[n] and names_a_label(rows[n].cells)]
        start = headers[-1] + 1 if headers else start
    return position, start


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _labels(table: Table, file_position: int, transcript_position: int | None) -> list[str | None]:
    if (position := transcript_position) is not None:
        table.refuse_extra_cells()
    else:
        others = {n: cells for n, cells in enumerate(table.columns()) if n != file_position}
        position = label_column(table, others, file_position)
    if position is None:
        return [None] * len(table.rows)
    return [cell or None for cell in table.column(position)]


def _one_hot_labels(table: Table, file_position: int) -> list[str]:
    """Roboflow's _classes.csv has a column of 0 and 1 for each class."""
    labels = []
    for line, cells in table.rows:
        marks = enumerate(zip(table.header, cells, strict=False))
        names = [
            name for n, (name, c) in marks if n != file_position and c and whole_number(c) != 0
        ]
        if len(names) != 1:
            raise InputError(
                f"{table.path}, line {line} marks {len(names)} classes, and top-1 needs just one.\n"
                "Keep the images that have one, or score with a metric of your own."
            )
        labels += names
    return labels


def _refuse_audio_offsets(table: Table) -> None:
    """In NeMo's manifests, a row with an offset stands for only a part of its recording."""
    if "offset" in table.header and "duration" in table.header:
        for row, offset in zip(table.rows, table.column(table.header.index("offset")), strict=True):
            if offset.strip("0."):
                raise InputError(
                    f"{table.path}, line {row.line} has an `offset` into its recording, which is "
                    "not supported.\nSave each utterance as a file of its own."
                )
