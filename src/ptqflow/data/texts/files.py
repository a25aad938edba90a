"""Read texts and their labels from a table or a plain text file."""

import json
import logging
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.files import tables
from ptqflow.data.files.folders import RECORD_SUFFIXES, TABLE_SUFFIXES
from ptqflow.data.files.limits import MAX_TEXT_BYTES
from ptqflow.data.files.tables import Row, Table
from ptqflow.data.files.text import folded, numbered_lines, read_text, whole_number
from ptqflow.data.labels.columns import LABEL_WORDS, is_id_name, label_column
from ptqflow.data.texts.chat import Conversation, conversation_columns
from ptqflow.data.texts.header import (
    KNOWN_NAMES,
    PAIR_NAMES,
    TEXT_NAMES,
    find_named_header,
    first_row_of_numbers,
)
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# The header is judged from the starts of the first lines. That is enough to see a class repeat,
# and takes little time or memory even if a whole corpus is one line.
SAMPLED_LINES, SAMPLED_CHARACTERS = 500, 4096
# Cells with this many words are texts. Class names and ids are shorter.
PROSE_WORDS = 4


class Text(NamedTuple):
    line: int
    # One text, a pair that the model reads together, or one Conversation.
    parts: tuple[Any, ...]
    # An InputError if the label column is ambiguous. It is raised only where labels are needed.
    label: Any = None


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def read_whole(path: Path) -> str:
    return read_text(path, MAX_TEXT_BYTES)


def read_texts(path: Path, completes: bool = False) -> list[Text]:
    """Return a text for each row of a table, or for each line of any other file.

    With `completes`, as for a language model, each prompt is joined with its completion.
    """
    table: Table | None
    if path.suffix.lower() in RECORD_SUFFIXES:
        table = tables.read_records(path, MAX_TEXT_BYTES)
    else:
        content = read_whole(path)
        if (table := _parse_table(path, content)) is None:
            return [Text(number, (line.strip(),)) for number, line in numbered_lines(content)]
    if not any(row.cells for row in table.rows):
        return []
    table.refuse_extra_cells()
    return _conversations(table) or (completes and _completed_prompts(table)) or _texts(table)


def _parse_table(path: Path, content: str) -> Table | None:
    """Return None for plain text: a .txt file is a table only if a header names its columns."""
    delimiter = tables.find_delimiter(content)
    mark = delimiter or tables.default_delimiter(path)
    # Quotes are not parsed yet, since those of a title or of plain text need not be valid CSV.
    top_rows = [
        Row(number, [cell.strip('" ') for cell in line[:SAMPLED_CHARACTERS].split(mark)])
        for number, line in numbered_lines(content)[:SAMPLED_LINES]
    ]
    header = find_named_header(top_rows, bool(delimiter))
    if not is_table(path) and not (header and delimiter and _names_text_columns(header)):
        return None
    if header is None:
        return _without_named_header(path, tables.split_rows(path, content, mark))
    if header is not top_rows[0]:
        log.info("Taking line %d of %s as its header, below a title.", header.line, path)
    title_lines = header.line - 1
    untitled = "\n" * title_lines + content.split("\n", title_lines)[-1]
    rows = tables.split_rows(path, untitled, mark if len(header.cells) > 1 else "")
    return Table.from_rows(path, rows, 1)


def _names_text_columns(header: Row) -> bool:
    """`Good morning, class` is a line of prose, although it ends in a name for labels."""
    names = set(map(folded, header.cells)) - set(LABEL_WORDS)
    return len(header.cells) > 1 and bool(names & KNOWN_NAMES)


def _without_named_header(path: Path, rows: list[Row]) -> Table:
    start = first_row_of_numbers(rows)
    if len({len(row.cells) for row in rows[max(start - 1, 0) :]}) > 1:
        raise InputError(
            f"{path} has no header, and its rows differ in their number of columns.\n"
            "Name the columns `text` and `label`, below any title, or save one text a line as .txt."
        )
    return Table.from_rows(path, rows, start)


def _conversations(table: Table) -> list[Text]:
    """Return nothing for a table of plain texts."""
    names = [name.strip().lower() for name in table.header]
    if not names:
        return []
    records = [dict(zip(names, cells, strict=True)) for cells in zip(*table.columns(), strict=True)]
    if not (turn_columns := conversation_columns(table.path, records)):
        return []
    label = next((name for name in names if name in LABEL_WORDS), "")
    return [
        Text(row.line, (Conversation(record, turn_columns),), _as_label(record.get(label)))
        for row, record in zip(table.rows, records, strict=True)
    ]


def _completed_prompts(table: Table) -> list[Text]:
    """Return nothing unless the texts are strings in the columns `prompt` and `completion`."""
    names = list(map(folded, table.header))
    if "text" in names or not {"prompt", "completion"} <= set(names):
        return []
    prompts, completions = (table.column(names.index(name)) for name in ("prompt", "completion"))
    texts = []
    for row, *pair in zip(table.rows, prompts, completions, strict=True):
        prompt, completion = (cell or "" for cell in pair)
        if not (isinstance(prompt, str) and isinstance(completion, str)):
            return []
        has_space = prompt[-1:].isspace() or completion[:1].isspace()
        if text := (prompt + ("" if has_space else " ") + completion).strip():
            texts.append(Text(row.line, (text,)))
    return texts


def _texts(table: Table) -> list[Text]:
    columns = {n: list(map(_as_text, cells)) for n, cells in enumerate(table.columns())}
    positions = _text_positions(table, columns)
    for position in positions:
        for row, cell in zip(table.rows, table.column(position), strict=True):
            if isinstance(cell, list | dict):
                raise InputError(
                    f"{table.path}, line {row.line} has a list or an object in place of its text.\n"
                    "Give a string as `text`, or a conversation's turns as `messages`."
                )
    ids = [n for n, name in enumerate(table.header) if is_id_name(name)]
    others = {n: cells for n, cells in columns.items() if n not in (*positions, *ids)}
    parts = zip(*(columns[n] for n in positions), strict=True)
    lines = [row.line for row in table.rows]
    texts = list(map(Text, lines, parts, _labels(table, others, positions)))
    _report_empty_texts(table.path, texts, list(others.values()))
    return [text for text in texts if any(text.parts)]


def _text_positions(table: Table, columns: dict[int, list[str]]) -> list[int]:
    """Return the position of the column of texts, or the two positions of a pair."""
    names = list(map(folded, table.header))
    for wanted in (*PAIR_NAMES, *zip(TEXT_NAMES)):
        if set(wanted) <= set(names):
            others = (n for n, name in enumerate(names) if name not in (*wanted, *LABEL_WORDS))
            if unused := [repr(names[n]) for n in others if _mean_words(columns[n]) >= PROSE_WORDS]:
                log.warning(
                    "From %s the model gets %s, and not %s. For pairs, name the columns `text` and "
                    "`text_pair`.",
                    table.path,
                    " and ".join(map(repr, wanted)),
                    listing(unused, 3),
                )
            return list(map(names.index, wanted))
    # With no known name, the texts are the column that seldom repeats a cell. If several do not,
    # prefer one whose cells mostly have more than one word, and then one that is not all numbers.
    varied = [n for n, cells in columns.items() if 2 * len(set(cells)) > len(cells)]
    wordy = [n for n in varied if _mean_words(columns[n]) > 1.5]
    positions = wordy or [n for n in varied if None in map(whole_number, columns[n])]
    if len(columns) > 1 and len(positions) != 1:
        first_row = listing(map(repr, table.header or table.rows[0].cells), 4)
        raise InputError(
            f"{table.path} does not show which column holds the texts: it starts with {first_row}."
            "\nName that column `text`, or a pair of them `text` and `text_pair`."
        )
    return positions or [0]


def _labels(table: Table, others: dict[int, list[str]], text_positions: list[int]) -> list[Any]:
    """Return each row's label from one of the `others`, or the error that says why not."""
    try:
        position = label_column(table, others, text_positions[0])
        if position is None:
            return [None] * len(table.rows)
        # The label of a question may be about a second text, which the model would not get.
        names = [folded(table.header[n]) for n in text_positions if table.header]
        if names in (["question"], ["query"]):
            for n, cells in others.items():
                if n != position and _mean_words(cells) >= PROSE_WORDS:
                    raise InputError(
                        f"{table.path} may hold pairs, with {table.header[n]!r} as the second text."
                        "\nName the model's input `text`, and a pair's second half `text_pair`."
                    )
    except InputError as error:
        return [error] * len(table.rows)
    return list(map(_as_label, table.column(position)))


def _report_empty_texts(path: Path, texts: list[Text], other_columns: list[list[str]]) -> None:
    lines = []
    for text, *cells in zip(texts, *other_columns, strict=True):
        if any(text.parts) or not any(cells):
            continue
        if any(len(cell.split()) >= PROSE_WORDS for cell in cells):
            raise InputError(
                f"{path}, line {text.line} has its text in another column than the other rows.\n"
                "Keep all texts in one column."
            )
        lines.append(text.line)
    if lines:
        log.warning("%s has no text on line %s, so those give no sample.", path, listing(lines, 5))


def _mean_words(cells: list[str]) -> float:
    return statistics.fmean(len(cell.split()) for cell in cells)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, default=str)


def _as_label(value: Any) -> Any:
    """Empty cells and pandas' NaN become None. JSON's numbers and lists keep their types."""
    if isinstance(value, float) and math.isnan(value):
        return None
    return (value.strip() or None) if isinstance(value, str) else value
