"""Read texts and their labels from a table or a plain text file."""

import json
import logging
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.files import tables
from ptqflow.data.files.folders import RECORD_SUFFIXES, is_table
from ptqflow.data.files.limits import MAX_TEXT_BYTES
from ptqflow.data.files.tables import HEADER_SEARCH_ROWS, Row, Table
from ptqflow.data.files.text import folded, is_number, numbered_lines, read_text, whole_number
from ptqflow.data.labels.columns import LABEL_WORDS, is_id_name, label_column
from ptqflow.data.texts.chat import Conversation, conversation_columns
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# The search for a header reads only this many lines, and this many characters of each. That is
# enough to see whether a word recurs as a class, and is cheap even for a corpus on one line.
SAMPLED_LINES, SAMPLED_CHARACTERS = 500, 4096
# A cell with at least this many words counts as prose. Class names and ids are shorter.
PROSE_WORDS = 4
NAME_THEM = "Name the column of texts `text`, and that of a pair's second half `text_pair`."
# Names of the column of texts, and of the two columns of a pair, in order of preference.
TEXT_NAMES = """text sentence review content comment tweet message document passage phrase
utterance body query question input prompt""".split()
PAIR_NAMES = (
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
KNOWN_NAMES = {*TEXT_NAMES, *sum(PAIR_NAMES, ()), *LABEL_WORDS}
# A row with one of these names is surely a header. Other known names could also be a title
# ("Review") or a class ("question").
UNMISTAKABLE_NAMES = {"text", "sentence"}
# A cell with more words is a text, not a column's name.
MAX_NAME_WORDS = 3


class Text(NamedTuple):
    line: int
    # One text, a pair that the model reads together, or one Conversation.
    parts: tuple[Any, ...]
    # An InputError if the label column is ambiguous. It is raised later, if labels are needed.
    label: Any = None


def read_whole(path: Path) -> str:
    return read_text(path, MAX_TEXT_BYTES)


def read_texts(path: Path, completes: bool = False) -> list[Text]:
    """Return a text for each row or line. `completes` joins each prompt with its completion."""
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
    """Parse a table, or return None for plain text. A .txt file needs a header to be a table."""
    default, top = tables.default_delimiter(path), content.partition("\n")[0][:SAMPLED_CHARACTERS]
    # A plain header shows the delimiter even if most rows lack a label, and so the delimiter too.
    shown = (m for m in tables.DELIMITERS if len(KNOWN_NAMES & {*map(folded, top.split(m))}) > 1)
    delimiter = next(shown, "") or tables.find_delimiter(content)
    mark = delimiter or default
    # Split without a CSV parser for now, since a title or prose may have unbalanced quotes.
    top_rows = [
        Row(number, [cell.strip('" ') for cell in line[:SAMPLED_CHARACTERS].split(mark)])
        for number, line in numbered_lines(content)[:SAMPLED_LINES]
    ]
    header = _find_named_header(top_rows, bool(delimiter))
    names = list(map(folded, header.cells)) if header and delimiter else []
    # The header must name a text column, or the prose line `Good morning, class` would pass as one.
    names_texts = len(names) > 1 and KNOWN_NAMES.intersection(names).difference(LABEL_WORDS)
    if not (is_table(path) or names_texts):
        return None
    if header is None:
        mark = tables.find_delimiter(content, f"\t{default}{tables.DELIMITERS}") or default
        rows = tables.split_rows(path, content, mark)
        start = _first_row_of_numbers(rows)
        if len({len(row.cells) for row in rows[max(start - 1, 0) :]}) > 1:
            cause = f"{path} has no header, and its rows differ in their number of columns."
            raise InputError(f"{cause}\nName them `text` and `label`, or save the texts as .txt.")
        return Table.from_rows(path, rows, start)
    if header is not top_rows[0]:
        log.info("Taking line %d of %s as its header, below a title.", header.line, path)
    title_lines = header.line - 1
    untitled = "\n" * title_lines + content.split("\n", title_lines)[-1]
    # The spaces and line breaks between a prompt and its completion are part of the text.
    strip = "completion" not in names
    rows = tables.split_rows(path, untitled, mark if len(header.cells) > 1 else "", strip)
    return Table.from_rows(path, rows, 1)


def _conversations(table: Table) -> list[Text]:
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
                cause = f"{table.path}, line {row.line} has a list or an object as its text."
                raise InputError(f"{cause}\nGive a string as `text`, or a chat as `messages`.")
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
                used = f"From {table.path} the model gets {' and '.join(map(repr, wanted))}"
                log.warning("%s, and not %s. %s", used, listing(unused, 3), NAME_THEM)
            return list(map(names.index, wanted))
    # No column has a known name, so guess. The texts are the column whose cells are mostly distinct
    # and average over 1.5 words, or failing that are mostly distinct and not all numbers.
    possible = (n for n in columns if not names or names[n] not in LABEL_WORDS)
    varied = [n for n in possible if 2 * len(set(columns[n])) > len(columns[n])]
    wordy = [n for n in varied if _mean_words(columns[n]) > 1.5]
    positions = wordy or [n for n in varied if None in map(whole_number, columns[n])]
    if len(columns) > 1 and len(positions) != 1:
        first_row = listing(map(repr, table.header or table.rows[0].cells), 4)
        cause = f"{table.path} does not show which column holds the texts: see {first_row}."
        raise InputError(f"{cause}\n{NAME_THEM}")
    return positions or [0]


def _labels(table: Table, others: dict[int, list[str]], text_positions: list[int]) -> list[Any]:
    try:
        position = label_column(table, others, text_positions[0])
        if position is None:
            return [None] * len(table.rows)
        # Refuse the labels if they may depend on a prose column, such as the passage that a
        # question is about, which the model would never see.
        names = [folded(table.header[n]) for n in text_positions if table.header]
        prose = [n for n in others if n != position and _mean_words(others[n]) >= PROSE_WORDS]
        if prose and names in (["question"], ["query"]):
            cause = f"{table.path} may hold pairs, with {table.header[prose[0]]!r} as second text."
            raise InputError(f"{cause}\n{NAME_THEM}")
    except InputError as error:
        return [error] * len(table.rows)
    return list(map(_as_label, table.column(position)))


def _report_empty_texts(path: Path, texts: list[Text], other_columns: list[list[str]]) -> None:
    lines = []
    for text, *cells in zip(texts, *other_columns, strict=True):
        if any(text.parts) or not any(cells):
            continue
        if any(len(cell.split()) >= PROSE_WORDS for cell in cells):
            cause = f"{path}, line {text.line} has its text in another column than the other rows."
            raise InputError(f"{cause}\nKeep all texts in one column.")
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


def _find_named_header(rows: list[Row], is_delimited: bool) -> Row | None:
    """Find the header by known column names, such as `text`, since the data rows hold words too."""
    names = [[folded(cell) for cell in row.cells] for row in rows]
    searched = range(min(len(rows), HEADER_SEARCH_ROWS))
    candidates = [n for n in searched if _could_be_header(names, n)]
    if is_delimited:
        # A single word above a table of several columns is its title.
        candidates = [n for n in candidates if _filled(names[n]) > 1] or candidates
    for n in candidates:
        if len(KNOWN_NAMES.intersection(names[n])) > 1 or UNMISTAKABLE_NAMES.intersection(names[n]):
            return rows[n]
    # If several rows could be the header, take the last. The rows above it are titles.
    return rows[candidates[-1]] if candidates else None


def _first_row_of_numbers(rows: list[Row]) -> int:
    """Return the row index at which a column turns from words to numbers, or 0 if none does."""
    for position, cells in enumerate(Table(Path(), [], rows).columns()):
        start = sum(not is_number(cell) for cell in cells)
        is_near_top = 0 < start < min(HEADER_SEARCH_ROWS, len(rows))
        # An empty cell above numbers is a missing label, and not a header. The exception is column
        # 0, where pandas writes its index with no name.
        is_header = is_near_top and (cells[start - 1] or position == 0)
        if is_header and all(map(is_number, cells[start:])):
            return start
    return 0


def _could_be_header(rows: list[list[str]], index: int) -> bool:
    cells = rows[index]
    known = KNOWN_NAMES.intersection(cells)
    if not known or any(len(cell.split()) > MAX_NAME_WORDS for cell in cells):
        return False
    if len(known) > 1:
        return True
    name = known.pop()
    if _filled(cells) == 1:
        if name in LABEL_WORDS:
            return False  # Labels alone are not a table of texts, so this is a title.
    elif any(name in row for row in rows if _filled(row) > 1 and row != cells):
        return False  # A word that other rows repeat is a class.
    full_rows_above = sum(_filled(row) >= _filled(cells) for row in rows[:index])
    if full_rows_above and _filled(cells) > 1:
        position = cells.index(name)
        column = [row[position] for row in rows[index + 1 :] if position < len(row)]
        if full_rows_above > 1 or name in LABEL_WORDS or 2 * len(set(column)) <= len(column):
            return False  # It is a row of data whose text or class happens to be a known name.
    if name in UNMISTAKABLE_NAMES:
        return True
    # A header has no numbers. At most one row above it, a title, has as many filled cells.
    return full_rows_above <= 1 and not any(map(is_number, cells))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
