"""The rows of a table in any format: CSV, TSV, JSON, JSON Lines or Parquet."""

import csv
import json
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.files.folders import RECORD_SUFFIXES
from ptqflow.data.files.limits import MAX_KEYS, MAX_LABEL_BYTES
from ptqflow.data.files.parquet import read_parquet
from ptqflow.data.files.text import read_json_text, read_text
from ptqflow.utils.errors import InputError, brief

DELIMITERS = "\t;,|"
# Texts seldom hold these, so many data sets that use them quote nothing.
UNQUOTED_DELIMITERS = "\t|"


class Row(NamedTuple):
    # The row's number, in formats that have no lines.
    line: int
    # Text, but for the other values of JSON and Parquet.
    cells: list[Any]


class NoRowsError(InputError):
    """A JSON file that is no table, such as COCO's."""

    def __init__(self, message: str = "", content: Any = None) -> None:
        super().__init__(message)
        self.content = content


def read_rows(path: Path, most_bytes: int = MAX_LABEL_BYTES) -> list[Row]:
    """The non-empty rows as text, split at the delimiter that most lines have, if any does."""
    if path.suffix.lower() in RECORD_SUFFIXES:
        keys, records = read_records(path, most_bytes)
        texts = (Row(n, ["" if v is None else str(v) for v in values]) for n, values in records)
        return [Row(0, keys), *texts] if keys else []
    text = re.sub(r'(?m)^(# |"?sep=|```).*', "", read_text(path, most_bytes))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    counts = {mark: sum(mark in line for _, line in lines) for mark in DELIMITERS}
    mark = max(counts, key=counts.__getitem__)
    if counts[mark] * 2 <= len(lines):
        rows = [Row(n, [re.sub(r'^\s*"([^"]*)"', r"\1", line)]) for n, line in lines]
    else:
        # People type spaces around quoted cells.
        rows = split_rows(path, re.sub(f'(?m)" +(?=[{mark}]|$)', '"', text), mark, True)
    rows = [Row(line, [cell.strip() for cell in cells]) for line, cells in rows]
    return [row for row in rows if any(row.cells)]


def read_records(path: Path, most_bytes: int = MAX_LABEL_BYTES) -> tuple[list[str], list[Row]]:
    """The names of the columns, and each row's values. In JSON, a bare string is a `text`."""
    if path.suffix.lower() == ".parquet":
        keys, values = read_parquet(path, most_bytes)
        return keys, [Row(number, cells) for number, cells in enumerate(values, 1)]
    records = {
        number: value if isinstance(value, dict) else {"text": value}
        for number, value in _json_values(path, read_text(path, most_bytes))
    }
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    if len(keys) > MAX_KEYS:
        raise InputError(f"{path} has over {MAX_KEYS} keys.\nKeep the same few on each line.")
    return keys, [Row(number, list(map(record.get, keys))) for number, record in records.items()]


def _json_values(path: Path, text: str) -> list[tuple[int, Any]]:
    """A .json file holds a list, a map from file to label, or JSON Lines as NeMo's manifests do."""
    if path.suffix.lower() == ".json" and not re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        content = read_json_text(path)
        if isinstance(content, dict) and all(re.search(r"\.\w+$", key) for key in content):
            content = [{"file": file, "label": label} for file, label in content.items()]
        elif isinstance(content, dict) and {dict, list} & set(map(type, content.values())):
            cure = (
                "Write a list of objects, or one on each line. For boxes, set the recipe's decoder."
            )
            raise NoRowsError(f"{path} holds no rows.\n{cure}", content)
        return list(enumerate(content if isinstance(content, list) else [content], 1))
    values = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                values.append((number, json.loads(line)))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}, is not valid JSON: {brief(error, 80)}.\n"
                "Write one whole object on each line."
            ) from error
    return values


def split_rows(path: Path, text: str, mark: str, skip_spaces: bool = False) -> list[Row]:
    """The non-empty rows. With tabs, a quotation mark may be just a character, as in GLUE."""
    lines, rows = text.split("\n"), list[Row]()
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=mark, skipinitialspace=skip_spaces, strict=True)
    start = 1
    try:
        for cells in reader:
            rows.append(Row(start, cells))
            start = reader.line_num + 1
    except csv.Error as error:
        if mark not in UNQUOTED_DELIMITERS:
            raise InputError(
                f"{path}, line {start} has a quote that does not end with its cell: {error}.\n"
                "Put quotes around the whole cell, and double those within it."
            ) from error
        rows = []
    if mark in UNQUOTED_DELIMITERS and not (rows and _is_quoted(path, lines, rows, mark)):
        rows = [Row(number, line.split(mark)) for number, line in enumerate(lines, 1)]
    return [row for row in rows if any(map(str.strip, row.cells))]


def _is_quoted(path: Path, lines: list[str], rows: list[Row], mark: str) -> bool:
    """Whether the quotes are a spreadsheet's or pandas'. `rows` are read as if they were."""
    # Those double every quote within a cell.
    are_doubled = {
        cell.replace('"', '""') in "\n".join(lines[row.line - 1 : _last_line(row)])
        for row in rows
        for cell in row.cells
        if '"' in cell
    }
    has_doubled, has_lone = True in are_doubled, False in are_doubled
    joined = {row.line: row for row in rows if any("\n" in c or mark in c for c in row.cells)}
    if not joined or has_lone:
        return not has_lone
    widths = [len(row.cells) for row in rows if row.cells and row.line not in joined]
    width = statistics.mode(widths) if widths else 0
    # A tab or a line break within a cell leaves lines of other widths than a row has.
    spanned = (own for row in joined.values() for own in lines[row.line - 1 : _last_line(row)])
    are_rows = [own.count(mark) + 1 == width for own in spanned if own.strip()]
    if width != 1:
        return not all(are_rows) and (has_doubled or 2 * sum(are_rows) <= len(are_rows))
    if all(are_rows) and not has_doubled:
        row = joined[min(joined)]
        raise InputError(
            f"{path}, lines {row.line} to {_last_line(row)} are one quoted text, or several with "
            "lone quotes.\nFor one text a line, save it as .txt. Else save it as CSV."
        )
    return True


def _last_line(row: Row) -> int:
    return row.line + sum(str(cell).count("\n") for cell in row.cells)
