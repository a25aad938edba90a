"""Read a table from CSV, TSV, JSON, JSON Lines or Parquet.

A CSV may have a title above its header, or no header. Only the caller knows what its data looks
like. So it calls `read_rows`, finds the first data row, and passes that index to `Table.from_rows`.
"""

import contextlib
import csv
import itertools
import json
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.files.folders import RECORD_SUFFIXES
from ptqflow.data.files.limits import MAX_JSON_KEYS, MAX_LABEL_BYTES, check_bytes, refusing
from ptqflow.data.files.text import numbered_lines, parse_json, read_text
from ptqflow.utils.errors import InputError

# In order of preference. `;` comes before `,` because the commas in "1,5;2,5" are decimal marks.
DELIMITERS = "\t;,|"
# Comments, Excel's `sep=;` line, and the fences around a table that was pasted from Markdown.
IGNORED_LINE = re.compile(r'^(# |"?sep=|```).*', re.MULTILINE)
# The number of top rows that are searched for a header. It allows for a title and a few notes.
HEADER_SEARCH_ROWS = 8
# Parquet is unpacked in small batches, so that a file over the size limit is refused early.
BATCH_ROWS = 256
FEWER_ROWS = "Save only the rows in use: a few thousand are enough."


class Row(NamedTuple):
    # The line number, or the row number in a format without lines.
    line: int
    cells: list[Any]


@dataclass
class Table:
    path: Path
    # Empty if the table has no header.
    header: list[str]
    rows: list[Row]

    @classmethod
    def from_rows(cls, path: Path, rows: list[Row], start: int) -> "Table":
        """Make a table with data from `rows[start]` on. The row above, if any, is the header."""
        if not start:
            return cls(path, [], rows)
        header, width = rows[start - 1].cells, max(len(row.cells) for row in rows[start - 1 :])
        # Files that were concatenated repeat their header.
        data = [row for row in rows[start:] if row.cells != header]
        return cls(path, header + [""] * (width - len(header)), data)

    def column(self, position: int) -> list[Any]:
        return [row.cells[position] if position < len(row.cells) else "" for row in self.rows]

    def columns(self) -> list[list[Any]]:
        width = len(self.header) or max((len(row.cells) for row in self.rows), default=0)
        return [self.column(position) for position in range(width)]

    def refuse_extra_cells(self) -> None:
        """Refuse a row wider than the header: an unquoted delimiter may have split a text."""
        width = max((number for number, name in enumerate(self.header, 1) if name), default=0)
        for row in self.rows if width else ():
            if any(row.cells[width:]):
                cause = f"{self.path}, line {row.line} has more cells than its header."
                raise InputError(f"{cause}\nPut quotes around cells that hold the delimiter.")


class NotATableError(InputError):
    """The file holds another structure, such as COCO's JSON. `content` is the parsed file."""

    def __init__(self, message: str = "", content: Any = None) -> None:
        super().__init__(message)
        self.content = content


def read_rows(path: Path, max_bytes: int = MAX_LABEL_BYTES) -> list[Row]:
    """Return all non-empty rows as text, header included. A JSON or Parquet header is line 0."""
    if path.suffix.lower() in RECORD_SUFFIXES:
        table = read_records(path, max_bytes)
        rows = [Row(n, ["" if c is None else str(c) for c in cells]) for n, cells in table.rows]
        return [Row(0, table.header), *rows] if table.header else []
    text = IGNORED_LINE.sub("", read_text(path, max_bytes))
    return split_rows(path, text, find_delimiter(text))


def find_delimiter(text: str, marks: str = DELIMITERS) -> str:
    """Return the delimiter that most lines have outside quotes, or "" for a single column."""
    lines = [line for _, line in numbered_lines(re.sub(r'"[^"]*"', "_", text))]

    def longest_run(delimiter: str) -> int:
        runs = itertools.groupby(delimiter in line for line in lines)
        return max(sum(run) for _, run in runs)

    frequent = [mark for mark in marks if 2 * sum(mark in line for line in lines) > len(lines)]
    # Prefer the delimiter that is on the most consecutive lines. A TSV may have a comma in every
    # text, but its header has only tabs, so the tab wins. In a tie, the first mark wins.
    return max(frequent, key=longest_run, default="")


def default_delimiter(path: Path) -> str:
    return "," if path.suffix.lower() == ".csv" else "\t"


def split_rows(path: Path, text: str, delimiter: str, strip: bool = True) -> list[Row]:
    """Return the non-empty rows. With no `delimiter`, each has one cell."""
    quoted_cell = re.compile(rf'(?<![^\n{delimiter}]) *("[^"]*(?:""[^"]*)*") *(?![^\n{delimiter}])')
    # People type spaces around quoted cells, which the csv module does not allow.
    trimmed = quoted_cell.sub(r"\1", text)
    mark = delimiter or default_delimiter(path)
    if mark in ",;":
        rows = _parse(path, trimmed, mark)
    else:
        # Tab-separated data sets such as GLUE quote nothing, so `"` is an ordinary character there.
        # Also parse with quoting, but only if every `"` belongs to a well-formed quoted cell.
        rows = _parse(path, text, mark, quotes=False)
        if '"' in text and '"' not in quoted_cell.sub("", text):
            rows = _choose_reading(path, _parse(path, trimmed, mark), rows)
    rows = [row for row in rows if any(map(str.strip, row.cells))]
    if not delimiter:
        rows = [Row(line, [mark.join(cells)]) for line, cells in rows]
    return [Row(line, list(map(str.strip, cells))) for line, cells in rows] if strip else rows


def _parse(path: Path, text: str, delimiter: str, quotes: bool = True) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = (f"{line}\n" for line in text.split("\n"))
    reader = csv.reader(lines, delimiter=delimiter, quotechar='"' if quotes else None, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f"{path}, line {line} has a quote that does not end with its cell: {error}."
        raise InputError(f"{cause}\nQuote the whole cell, and double the quotes in it.") from error
    return [row for row in rows if row.cells]


def _choose_reading(path: Path, quoted: list[Row], plain: list[Row]) -> list[Row]:
    """Choose between a TSV parsed with and without quoting, by which gives more full-width rows.

    Two stray `"` in different rows look like one quoted cell, which swallows the rows between.
    """
    width = statistics.mode(len(row.cells) for row in quoted)
    whole_quoted = sum(len(row.cells) == width for row in quoted)
    whole_plain = sum(len(row.cells) == width for row in plain)
    has_escaped_quote = any('"' in cell for row in quoted for cell in row.cells)
    if has_escaped_quote or whole_quoted >= whole_plain:
        return quoted
    if width > 1 and len(plain) - whole_plain <= len(quoted) - whole_quoted:
        return plain
    line, cells = next(row for row in quoted if "\n" in "".join(row.cells))
    last_line = line + "".join(cells).count("\n")
    cause = f"{path}, lines {line} to {last_line} are one quoted text, or several with lone quotes."
    raise InputError(f"{cause}\nFor one text a line, save it as .txt. Otherwise save it as CSV.")


def read_records(path: Path, max_bytes: int = MAX_LABEL_BYTES) -> Table:
    """Read JSON or Parquet, whose cells keep their types. Bare JSON values go in column `text`."""
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path, max_bytes)
    records = {
        line: value if isinstance(value, dict) else {"text": value}
        for line, value in _json_values(path, max_bytes)
    }
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    if len(keys) > MAX_JSON_KEYS:
        raise InputError(f"{path} has over {MAX_JSON_KEYS} keys.\nKeep the same few on each line.")
    rows = [Row(line, [record.get(key) for key in keys]) for line, record in records.items()]
    return Table(path, keys, rows)


def _json_values(path: Path, max_bytes: int) -> list[tuple[int, Any]]:
    """Return each row's number and value, from JSON Lines, a list, or a map from file to label."""
    text = read_text(path, max_bytes)
    # NeMo's manifests are JSON Lines with the suffix .json.
    if path.suffix.lower() != ".json" or re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        cure = "Write one whole object on each line."
        return [(n, parse_json(s, f"{path}, line {n},", cure)) for n, s in numbered_lines(text)]
    content = parse_json(text, str(path))
    if isinstance(content, dict) and all(re.search(r"\.\w+$", key) for key in content):
        content = [{"file": file, "label": label} for file, label in content.items()]
    elif isinstance(content, dict) and any(isinstance(v, dict | list) for v in content.values()):
        cure = "Write a list of objects, or one on each line. For boxes, set the recipe's decoder."
        raise NotATableError(f"{path} holds no rows.\n{cure}", content)
    return list(enumerate(content if isinstance(content, list) else [content], 1))


def _read_parquet(path: Path, max_bytes: int) -> Table:
    with _parquet_file(path) as file:
        for column in file.schema:
            if column.path.endswith(".bytes"):
                cause = f"{path} has media embedded in column {column.path.split('.')[0]!r}."
                raise InputError(f"{cause}\nSave them as files, with a CSV of names and labels.")
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_bytes(path, sum(group.total_byte_size for group in groups), max_bytes, FEWER_ROWS)
        # Skip the columns in which pandas stores its row numbers.
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        rows, size = list[list[Any]](), 0
        for batch in file.iter_batches(BATCH_ROWS, columns=names):
            # A repeated value is stored once, so the size in the metadata is only a lower bound.
            check_bytes(path, size := size + batch.nbytes, max_bytes, FEWER_ROWS)
            rows += map(list, zip(*(column.to_pylist() for column in batch.columns), strict=True))
        return Table(path, names, [Row(number, cells) for number, cells in enumerate(rows, 1)])


def class_names(path: Path) -> list[str]:
    """Return the class names that Hugging Face's `datasets` stores for the column `label`."""
    with _parquet_file(path) as file:
        metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return list(metadata.get("info", {}).get("features", {}).get("label", {}).get("names", []))


@contextlib.contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # It is slow to import, so only runs that read Parquet pay for it.

    errors = OSError, UnicodeDecodeError, json.JSONDecodeError, pyarrow.ArrowException
    unreadable = refusing(f"{path} cannot be read as Parquet", "Save or fetch it again.", *errors)
    with unreadable, path.open("rb") as source, pyarrow.parquet.ParquetFile(source) as file:
        yield file
