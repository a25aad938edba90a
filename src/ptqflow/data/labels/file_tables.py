"""Tables that name files, and may label them: CSV, TSV, or `name label` on each line."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Generic, NamedTuple, TypeVar

from ptqflow.data.files.folders import SAMPLE_SUFFIXES, SOUND_SUFFIXES
from ptqflow.data.files.rows import Row, read_rows
from ptqflow.data.labels.columns import label_column, one_hot_labels, says_label, transcript_column
from ptqflow.utils.errors import InputError, listing

T = TypeVar("T")

FILE_HEADINGS = re.compile(r".*(file|image|path|audio).*", re.IGNORECASE)

# A title and notes may stand above the heading.
TOP_LINES = 8


class Line(NamedTuple):
    where: str
    file: str
    # The error, if the table does not show its labels: a list to calibrate on needs none.
    label: str | InputError | None


class Table(NamedTuple):
    path: Path
    lines: list[Line]
    # Whether its heading calls a column the labels. None if it has no heading.
    has_label_heading: bool | None


class UnrelatedTableError(InputError):
    """It names none of the data's files."""


def read_table(path: Path, is_file: Callable[[str], bool]) -> Table:
    """The file column is the one that names most files. Rows above its first are headings."""
    rows = [_split(row, is_file) for row in read_rows(path)]
    width = max((len(row.cells) for row in rows), default=0)
    table = [row.cells + [""] * (width - len(row.cells)) for row in rows]
    # Line 0 holds the keys of JSON or Parquet, which name no files even if they are numbers.
    hits = [
        [row.line > 0 and bool(c) and is_file(c) for row, c in zip(rows, column, strict=True)]
        for column in zip(*table, strict=True)
    ]
    if not any(map(any, hits)):
        sample = listing((repr(row.cells[0]) for row in rows), 3) or "nothing"
        raise UnrelatedTableError(
            f"{path} names none of the data's files; it lists {sample}.\n"
            "Write a file's name on each line, relative to the list or to the data folder."
        )
    # Row numbers and labels can match files named 0.png, 1.png: cells with an extension win.
    dotted = [
        sum(
            hit and PurePosixPath(cell).suffix[1:2].isalpha()
            for hit, cell in zip(*pair, strict=True)
        )
        for pair in zip(hits, zip(*table, strict=True), strict=True)
    ]
    headed = [bool(FILE_HEADINGS.fullmatch(cell)) for cell in table[0]]
    files = max(range(width), key=lambda n: (dotted[n], headed[n] and any(hits[n]), sum(hits[n])))
    first = hits[files].index(True)
    suffix = PurePosixPath(table[first][files]).suffix.lower()
    # Rows above may name files that are missing, or that belong to another folder.
    named = (PurePosixPath(cells[files]).suffix.lower() for cells in table[:first])
    kinds = {suffix, *SAMPLE_SUFFIXES} - {""}
    first = next((n for n, own in enumerate(named) if own in kinds), first)
    if not suffix:
        tops = enumerate(table[: min(first, TOP_LINES)])
        first = max(
            (n + 1 for n, cells in tops if cells[files] and says_label(cells)), default=first
        )
    heading = table[first - 1] if first else None
    pairs = zip(rows[first:], table[first:], strict=True)
    body = [(row.line, cells) for row, cells in pairs if cells != heading]
    _refuse_offsets(path, heading, body)
    labels: Sequence[str | InputError | None]
    has_label_heading = None if heading is None else says_label(heading)
    try:
        column = (
            transcript_column(path, rows[first:], heading) if suffix in SOUND_SUFFIXES else None
        )
        has_label_heading = column is not None or has_label_heading
        if heading and path.stem == "_classes":
            labels = one_hot_labels(path, body, heading, files)
        else:
            if column is None:
                column = label_column(path, [cells for _, cells in body], heading, files)
            labels = [None if column is None else cells[column] or None for _, cells in body]
    except InputError as unclear:
        labels = [unclear] * len(body)
    lines = [
        Line(f"{path}, line {line}", cells[files], label)
        for (line, cells), label in zip(body, labels, strict=True)
    ]
    return Table(path, lines, has_label_heading)


def _refuse_offsets(
    path: Path, heading: list[str] | None, body: list[tuple[int, list[str]]]
) -> None:
    """In NeMo's manifests, a row may stand for a part of its recording."""
    if heading and "offset" in heading and "duration" in heading:
        column = heading.index("offset")
        if line := next((line for line, cells in body if cells[column].strip("0.")), None):
            raise InputError(
                f"{path}, line {line} has an `offset` into its recording, which is not supported."
                "\nSave each utterance as a file of its own."
            )


def _split(row: Row, is_file: Callable[[str], bool]) -> Row:
    """A line with no delimiter is a name, or a name and then a label. Either may hold spaces."""
    text = row.cells[0]
    if len(row.cells) > 1 or is_file(text):
        return row
    cuts = [(text[: gap.start()], text[gap.end() :]) for gap in re.finditer(r"\s+", text)]
    cut = next((cut for cut in reversed(cuts) if is_file(cut[0])), cuts[-1] if cuts else (text,))
    return Row(row.line, list(cut))


class FileIndex(Generic[T]):
    """Finds files by the end of their path, in any letter case, with or without the extension."""

    def __init__(self, files: Sequence[tuple[str, T]]) -> None:
        # By a name and then its folders upwards: files with just that path, and with a longer one.
        self._whole: dict[tuple[str, ...], list[tuple[str, T]]] = defaultdict(list)
        self._longer: dict[tuple[str, ...], list[tuple[str, T]]] = defaultdict(list)
        for path, item in files:
            name, folders = _name_and_folders(path)
            for key in {name.casefold(), PurePosixPath(name).stem.casefold()}:
                self._whole[key, *folders].append((name, item))
                for depth in range(len(folders)):
                    self._longer[key, *folders[:depth]].append((name, item))

    def __contains__(self, path: str) -> bool:
        key = (_name_and_folders(path)[0].casefold(),)
        return key in self._whole or key in self._longer

    def find(self, path: str, where: str) -> T | None:
        """The file that shares most folders with `path`, where one of the two ends in the other."""
        name, folders = _name_and_folders(path)
        key = (name.casefold(), *folders)
        found = self._whole.get(key) or self._longer.get(key)
        while not found and (key := key[:-1]):
            found = self._whole.get(key)
        if not found:
            return None
        matches = [item for own, item in found if own == name] or [item for _, item in found]
        if len(matches) > 1:
            raise InputError(
                f"{where}: {path!r} fits {len(matches)} files.\nWrite its folder as well."
            )
        return matches[0]


def _name_and_folders(path: str) -> tuple[str, list[str]]:
    clean = unicodedata.normalize("NFC", path).replace("\\", "/")
    *folders, name = [part for part in clean.split("/") if part not in ("", ".")] or [""]
    return name, [folder.casefold() for folder in reversed(folders)]
