"""Texts, and their labels, from CSV, TSV, JSON Lines or plain text."""

import csv
import io
import json
import logging
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.base.errors import InputError, listing
from ptqflow.data.folders import JSON_LINES_SUFFIXES
from ptqflow.data.labels.columns import LABEL_WORDS, ROW_HEADINGS, label_column
from ptqflow.data.limits import MOST_TEXT_BYTES
from ptqflow.data.text import DELIMITERS, Row, folded, read_json_lines, read_text, whole_number

log = logging.getLogger(__name__)

# In order of preference.
TEXT_HEADINGS = """text sentence review content comment tweet message document passage phrase
utterance body query question input prompt""".split()
PAIR_HEADINGS = (
    ("sentence1", "sentence2"),
    ("sentence 1", "sentence 2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("text", "text pair"),
    ("text a", "text b"),
    ("text1", "text2"),
)
KNOWN_HEADINGS = {*TEXT_HEADINGS, *sum(PAIR_HEADINGS, ()), *LABEL_WORDS}
# A title and notes may stand above the heading.
TOP_LINES, SEARCHED_LINES = 8, 500
# A column with this many words in a cell, on average, holds texts.
PROSE_WORDS = 4


class Text(NamedTuple):
    line: int
    # One text, or a pair that the model reads together.
    parts: tuple[str, ...]
    # An InputError if the table does not show its labels.
    label: Any = None


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", *JSON_LINES_SUFFIXES)


def read_whole(path: Path) -> str:
    return read_text(path, MOST_TEXT_BYTES)


def read_texts(path: Path) -> list[Text]:
    """A table's rows, or else a text on each line."""
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        keys, records = read_json_lines(path, MOST_TEXT_BYTES)
        return _from_table(path, keys, records)
    text = read_whole(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    heading = _heading(lines[:SEARCHED_LINES], is_table(path))
    # A .txt file is a table if a heading of several columns says so, as spreadsheets save it.
    if not is_table(path) and not (heading and heading[1]):
        return [Text(number, (line.strip(),)) for number, line in lines]
    if heading is None:
        return _without_known_heading(path, text, [line for _, line in lines])
    start, mark = heading
    rows = list(_rows(path, "\n" * (start - 1) + text.split("\n", start - 1)[-1], mark or ","))
    titles = rows[0].cells
    if not mark:
        rows = [Row(row.line, [",".join(row.cells)]) for row in rows]
    return _from_table(path, titles, [row for row in rows if row.cells != titles])


def _heading(lines: list[tuple[int, str]], is_expected: bool) -> tuple[int, str] | None:
    """Its line, and its delimiter if it has one."""
    for mark in (*DELIMITERS, ""):
        rows = [
            [folded(cell.strip('" ')) for cell in line.split(mark or "\0")] for _, line in lines
        ]
        for index, (number, line) in enumerate(lines[:TOP_LINES]):
            if mark in line and _is_heading(rows, index, is_expected):
                return number, mark
    return None


def _is_heading(rows: list[list[str]], index: int, is_expected: bool) -> bool:
    """A class may be called "question" too, and a sentence may end in ", class"."""
    cells, below = rows[index], [row for row in rows[index + 1 :] if row != rows[index]]
    known, filled = KNOWN_HEADINGS.intersection(cells), sum(map(bool, cells))
    if not known or max(len(cell.split()) for cell in cells) > 3:
        return False
    if len(known) == filled or len(known) > 1:
        return True
    follows_data = any(sum(map(bool, row)) >= filled for row in rows[:index])
    if follows_data or any(known.intersection(row) for row in below):
        return False
    is_regular = 2 * sum(len(row) >= len(cells) for row in below) > len(below)
    return is_expected or (is_regular and known.isdisjoint(LABEL_WORDS))


def _without_known_heading(path: Path, text: str, lines: list[str]) -> list[Text]:
    counts = {mark: sum(mark in line for line in lines) for mark in DELIMITERS}
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    mark = max(counts, key=lambda mark: (counts[mark], mark in "\t" + usual))
    rows = list(_rows(path, text, mark if 2 * counts[mark] > len(lines) else usual))
    if len({len(row.cells) for row in rows}) > 1:
        raise InputError(
            f"{path} has no heading, and its rows differ in their number of columns.\n"
            "Head the columns `text` and `label`, or save one text a line as .txt."
        )
    columns = list(zip(*(row.cells for row in rows), strict=True))
    # A heading in other words shows above a column of numbers.
    is_headed = any(
        whole_number(top) is None and rest and None not in map(whole_number, rest)
        for top, *rest in columns
    )
    return _from_table(path, rows[0].cells if is_headed else None, rows[is_headed:])


def _rows(path: Path, text: str, mark: str) -> Iterator[Row]:
    """Tab-separated files come with quoting, or with quotation marks that are just text."""

    def parse(quoting: int) -> list[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=mark, quoting=quoting, strict=True)  # type: ignore[arg-type]
        try:
            return [Row(reader.line_num, cells) for cells in reader]
        except csv.Error as error:
            raise InputError(
                f"{path}, line {reader.line_num}: {error}.\nCheck its quotes."
            ) from error

    try:
        rows = parse(csv.QUOTE_MINIMAL)
    except InputError:
        if mark != "\t":
            raise
        rows = []
    if mark == "\t" and (not rows or any(mark in cell for row in rows for cell in row.cells)):
        rows = parse(csv.QUOTE_NONE)
    return (row for row in rows if any(map(str.strip, row.cells)))


def _from_table(path: Path, titles: list[str] | None, rows: list[Row]) -> list[Text]:
    if not rows:
        return []
    width = len(titles or rows[0].cells)
    if wide := next((row for row in rows if any(row.cells[width:])), None):
        raise InputError(
            f"{path}, line {wide.line} has more cells than its heading.\n"
            "Put quotes around texts that hold the delimiter."
        )
    values: list[list[Any]] = [[*row.cells, *[""] * width][:width] for row in rows]
    table = [list(map(_as_text, cells)) for cells in values]
    heading = titles and [title.strip() for title in titles]
    first, *second = chosen = _text_columns(path, heading, table)
    labels: list[Any]
    try:
        left_out = {*second, *(n for n, own in enumerate(heading or ()) if _is_id(own))}
        others = [["" if n in left_out else cell for n, cell in enumerate(row)] for row in table]
        column = label_column(path, others, heading, first)
        labels = [None if column is None else _as_label(cells[column]) for cells in values]
    except InputError as unclear:
        labels = [unclear] * len(rows)
    texts = (
        Text(row.line, tuple(cells[n] for n in chosen), label)
        for row, cells, label in zip(rows, table, labels, strict=True)
    )
    return [text for text in texts if any(text.parts)]


def _text_columns(path: Path, heading: list[str] | None, table: list[list[str]]) -> list[int]:
    names, columns = list(map(folded, heading or ())), list(zip(*table, strict=True))
    words = [statistics.mean(len(cell.split()) for cell in cells) for cells in columns]
    for wanted in (*PAIR_HEADINGS, *zip(TEXT_HEADINGS)):
        if set(wanted) <= set(names):
            others = (n for n, own in enumerate(names) if own not in (*wanted, *LABEL_WORDS))
            if unused := [repr(names[n]) for n in others if words[n] >= PROSE_WORDS]:
                log.warning(
                    "Of %s the model gets %s, and not %s. For pairs, head the columns `text` and "
                    "`text_pair`.",
                    path,
                    " and ".join(map(repr, wanted)),
                    listing(unused, 3),
                )
            return list(map(names.index, wanted))
    varied = [n for n, cells in enumerate(columns) if 2 * len(set(cells)) > len(cells)]
    prose = [n for n in varied if words[n] > 1.5] or [
        n for n in varied if any(whole_number(cell) is None for cell in columns[n])
    ]
    if len(columns) > 1 and len(prose) != 1:
        found = listing(map(repr, heading or table[0]), 4)
        raise InputError(
            f"{path} does not show which column holds the texts: it starts with {found}.\n"
            "Head that column `text`, or a pair of them `text` and `text_pair`."
        )
    return prose or [0]


def _is_id(title: str) -> bool:
    name = folded(title)
    return bool(ROW_HEADINGS.fullmatch(name)) and set(name.split()).isdisjoint(LABEL_WORDS)


def _as_text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)


def _as_label(value: Any) -> Any:
    """JSON's numbers and lists stay what they are."""
    if isinstance(value, float) and math.isnan(value):
        return None  # As pandas writes a missing value.
    return (value.strip() or None) if isinstance(value, str) else value
