"""Texts, and their labels, from CSV, TSV, JSON, Parquet or plain text."""

import json
import logging
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.files.folders import RECORD_SUFFIXES, TABLE_SUFFIXES
from ptqflow.data.files.limits import MAX_TEXT_BYTES
from ptqflow.data.files.rows import DELIMITERS, Row, read_records, split_rows
from ptqflow.data.files.text import folded, is_number, read_text, whole_number
from ptqflow.data.labels.columns import LABEL_WORDS, ROW_HEADINGS, label_column
from ptqflow.data.texts.chat import Conversation, conversation_columns
from ptqflow.utils.errors import InputError, listing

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
# Headings that are hardly ever data.
PLAINEST = {"text", "sentence"}
# A title and notes may stand above the heading.
TOP_LINES, SEARCHED_LINES, SEARCHED_CHARACTERS = 8, 500, 4096
# A column with this many words in a cell, on average, holds texts.
PROSE_WORDS = 4


class Text(NamedTuple):
    line: int
    # One text, a pair that the model reads together, or one Conversation.
    parts: tuple[Any, ...]
    # An InputError if the table does not show its labels.
    label: Any = None


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def read_whole(path: Path) -> str:
    return read_text(path, MAX_TEXT_BYTES)


def read_texts(path: Path, completes: bool = False) -> list[Text]:
    """A table's rows, or else a text on each line.

    With `completes`, as for a language model, a prompt goes on in its completion.
    """
    if path.suffix.lower() in RECORD_SUFFIXES:
        keys, records = read_records(path, MAX_TEXT_BYTES)
        return _from_table(path, keys, records, completes)
    text = read_whole(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    starts = [(number, line[:SEARCHED_CHARACTERS]) for number, line in lines[:SEARCHED_LINES]]
    heading = _heading(starts, is_table(path))
    # A .txt file is a table if a heading of several columns says so, as spreadsheets save it.
    if not is_table(path) and not (heading and heading[1]):
        return [Text(number, (line.strip(),)) for number, line in lines]
    if heading is None:
        return _without_known_heading(path, text, [line for _, line in lines])
    start, mark = heading
    if start > lines[0][0]:
        log.info("Taking line %d of %s as its heading, and what is above as a title.", start, path)
    below = "\n" * (start - 1) + text.split("\n", start - 1)[-1]
    # Who types a space after the heading's delimiters types one before quoted texts too.
    is_spaced = bool(mark) and f"{mark} " in dict(starts)[start]
    rows = split_rows(path, below, mark or _usual_delimiter(path), is_spaced)
    titles = rows[0].cells
    if not mark:
        rows = [Row(row.line, [_usual_delimiter(path).join(row.cells)]) for row in rows]
    return _from_table(path, titles, [row for row in rows if row.cells != titles], completes)


def _usual_delimiter(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","


def _heading(lines: list[tuple[int, str]], is_expected: bool) -> tuple[int, str] | None:
    """Its line, and its delimiter if it has one."""
    tables = {
        mark: [[folded(cell.strip('" ')) for cell in line.split(mark or "\0")] for _, line in lines]
        for mark in (*DELIMITERS, "")
    }
    found: tuple[int, str] | None = None
    is_plain = False
    for index, (_, line) in enumerate(lines[:TOP_LINES]):
        marks = (m for m in tables if m in line and _is_heading(tables[m], index, is_expected))
        if (mark := next(marks, None)) is None:
            continue
        # A title such as "Sentiment" looks like a heading too, so the search goes on below it.
        filled = set(filter(None, tables[mark][index]))
        if len(filled & KNOWN_HEADINGS) > 1 or (len(filled) > 1 and filled & PLAINEST):
            return lines[index][0], mark
        # Below `text`, a line such as "comment" is a text, unless a table's rows follow it.
        split = [len(row) > 1 for row in tables[mark][index + 1 :]]
        if is_plain and 2 * sum(split) <= len(split):
            continue
        is_plain = filled <= PLAINEST
        if found is None or len(filled) > 1 or found[0] == index - 1 or is_plain:
            found = index, mark
    return found and (lines[found[0]][0], found[1])


def _is_heading(rows: list[list[str]], index: int, is_expected: bool) -> bool:
    """A class may be called "question" too, and a sentence may end in ", class"."""
    cells, below = rows[index], [row for row in rows[index + 1 :] if row != rows[index]]
    known, filled = KNOWN_HEADINGS.intersection(cells), sum(map(bool, cells))
    if not known or max(len(cell.split()) for cell in cells) > 3 or cells in rows[:index]:
        return False
    # Lines above that could be rows of this table. One of them may be a title.
    above = sum(sum(map(bool, row)) >= filled for row in rows[:index])
    if len(known) > 1 or (filled == 1 and (above < 2 or known <= PLAINEST)):
        return True
    if above > 1 or any(cell and cell in row for row in below for cell in cells):
        return False
    if above:
        # Only a heading stands over a column of texts, with no number beside it.
        position = cells.index(min(known))
        column = [row[position] for row in below if position < len(row)]
        has_number = any(whole_number(cell) is not None for cell in cells)
        if has_number or not known.isdisjoint(LABEL_WORDS) or 2 * len(set(column)) <= len(column):
            return False
    is_regular = 2 * sum(len(row) >= len(cells) for row in below) > len(below)
    return is_expected or (is_regular and known.isdisjoint(LABEL_WORDS))


def _without_known_heading(path: Path, text: str, lines: list[str]) -> list[Text]:
    counts = {mark: sum(mark in line for line in lines) for mark in DELIMITERS}
    usual = _usual_delimiter(path)
    mark = max(counts, key=lambda mark: (counts[mark], mark in "\t" + usual))
    rows = split_rows(path, text, mark if 2 * counts[mark] > len(lines) else usual)
    start = _first_numbered_row(rows)
    if len({len(row.cells) for row in rows[max(start - 1, 0) :]}) > 1:
        raise InputError(
            f"{path} has no heading, and its rows differ in their number of columns.\n"
            "Head the columns `text` and `label`, below any title, or save one text a line as .txt."
        )
    return _from_table(path, rows[start - 1].cells if start else None, rows[start:])


def _first_numbered_row(rows: list[Row]) -> int:
    """A heading in other words shows above a column of numbers. 0 if there is none."""
    for position in range(len(rows[-1].cells) if rows else 0):
        cells = [row.cells[position].strip() if position < len(row.cells) else "" for row in rows]
        start = sum(not is_number(cell) for cell in cells)
        if not 0 < start < min(TOP_LINES, len(rows)) or not all(map(is_number, cells[start:])):
            continue
        # An empty cell is a missing label, unless it heads pandas' row numbers.
        if cells[start - 1] or position == 0:
            return start
    return 0


def _from_table(
    path: Path, titles: list[str] | None, rows: list[Row], completes: bool = False
) -> list[Text]:
    if not any(row.cells for row in rows):
        return []
    width = len(titles or rows[0].cells)
    if wide := next((row for row in rows if any(row.cells[width:])), None):
        raise InputError(
            f"{path}, line {wide.line} has more cells than its heading.\n"
            "Put quotes around texts that hold the delimiter."
        )
    values: list[list[Any]] = [[*row.cells, *[""] * width][:width] for row in rows]
    if titles and (conversations := _conversations(path, titles, rows, values)):
        return conversations
    if titles and completes and (completed := _completed_prompts(titles, rows, values)):
        return completed
    table = [list(map(_as_text, cells)) for cells in values]
    heading = titles and [title.strip() for title in titles]
    first, *second = chosen = _text_columns(path, heading, table)
    for row, cells in zip(rows, values, strict=True):
        if any(isinstance(cells[n], list | dict) for n in chosen):
            raise InputError(
                f"{path}, line {row.line} has a list or an object in place of its text.\n"
                "Give a string as `text`, or a conversation's turns as `messages`."
            )
    left_out = {*second, *(n for n, own in enumerate(heading or ()) if _is_id(own))}
    others = [["" if n in left_out else cell for n, cell in enumerate(row)] for row in table]
    pairs = zip(rows, table, others, strict=True)
    _report_textless(path, [Row(r.line, o) for r, c, o in pairs if not any(c[n] for n in chosen)])
    labels: list[Any]
    try:
        column = label_column(path, others, heading, first)
        if heading and column is not None:
            _refuse_half_pairs(path, heading, table, {*chosen, column})
        labels = [None if column is None else _as_label(cells[column]) for cells in values]
    except InputError as unclear:
        labels = [unclear] * len(rows)
    texts = (
        Text(row.line, tuple(cells[n] for n in chosen), label)
        for row, cells, label in zip(rows, table, labels, strict=True)
    )
    return [text for text in texts if any(text.parts)]


def _conversations(
    path: Path, titles: list[str], rows: list[Row], values: list[list[Any]]
) -> list[Text]:
    """Empty for a table of plain texts."""
    names = [title.strip().lower() for title in titles]
    records = [dict(zip(names, cells, strict=True)) for cells in values]
    if not (columns := conversation_columns(path, records)):
        return []
    label = next((name for name in names if name in LABEL_WORDS), "")
    return [
        Text(row.line, (Conversation(record, columns),), _as_label(record.get(label)))
        for row, record in zip(rows, records, strict=True)
    ]


def _completed_prompts(titles: list[str], rows: list[Row], values: list[list[Any]]) -> list[Text]:
    """Empty unless the texts are strings under `prompt` and `completion`."""
    names = list(map(folded, titles))
    if "text" in names or not {"prompt", "completion"} <= set(names):
        return []
    texts, columns = [], (names.index("prompt"), names.index("completion"))
    for row, cells in zip(rows, values, strict=True):
        prompt, completion = (cells[n] or "" for n in columns)
        if not (isinstance(prompt, str) and isinstance(completion, str)):
            return []
        has_space = prompt[-1:].isspace() or completion[:1].isspace()
        if text := (prompt + ("" if has_space else " ") + completion).strip():
            texts.append(Text(row.line, (text,)))
    return texts


def _refuse_half_pairs(
    path: Path, heading: list[str], table: list[list[str]], used: set[int]
) -> None:
    """A question's label may be about another text too, and then says nothing of it alone."""
    if len(used) == 2 and any(folded(heading[n]) in ("question", "query") for n in used):
        for n in set(range(len(heading))) - used:
            if statistics.mean(len(cells[n].split()) for cells in table) >= PROSE_WORDS:
                raise InputError(
                    f"{path} may hold pairs, with {heading[n]!r} as the second text.\n"
                    "Head the model's input `text`, and for pairs its second half `text_pair`."
                )


def _report_textless(path: Path, rows: list[Row]) -> None:
    """For rows whose text column is empty, with their other cells."""
    for row in rows:
        if any(len(cell.split()) >= PROSE_WORDS for cell in row.cells):
            raise InputError(
                f"{path}, line {row.line} has its text in another column than the other rows.\n"
                "Keep all texts in one column."
            )
    if lines := [row.line for row in rows if any(row.cells)]:
        log.warning("%s has no text on line %s, so those give no sample.", path, listing(lines, 5))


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
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, default=str)


def _as_label(value: Any) -> Any:
    """JSON's numbers and lists stay what they are."""
    if isinstance(value, float) and math.isnan(value):
        return None  # As pandas writes a missing value.
    return (value.strip() or None) if isinstance(value, str) else value
