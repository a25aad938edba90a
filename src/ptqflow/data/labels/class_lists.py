"""Read a file of class names into the order of a model's outputs."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.files.text import read_json_text, read_text, read_yaml, whole_number
from ptqflow.utils.errors import InputError, listing

HEADINGS = frozenset(
    "class classes name names label labels id index idx category categories synset wnid".split()
)
COMMENTS = ("# ", "sep=", "```")
NUMBER_FIRST = re.compile(r"([0-9]+)\s*[:,;\t ]\s*(\S.*)")
NUMBER_LAST = re.compile(r"(.*[^\s:=])[\s:=]+([0-9]+)")


class _Table(NamedTuple):
    titles: list[str]
    rows: list[list[str]]
    delimiter: str = " "


def read_class_list(path: Path) -> list[str]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _from_structure(path, read_json_text(path))
    if suffix in (".yaml", ".yml") and isinstance(content := read_yaml(path), dict | list):
        return _from_structure(path, content)
    return _from_lines(path)


def _from_lines(path: Path) -> list[str]:
    raw = [line.strip() for line in read_text(path).split("\n")]
    raw = [line for line in raw if line.strip(",; \t") and not line.startswith(COMMENTS)]
    heading, raw = _cut_heading(raw)
    lines = [line.strip(",;").strip() for line in raw]
    for table in _as_tables(heading, lines):
        if names := _by_index_column(path, table):
            return names
    return [line.strip('"') for line in lines]


def _cut_heading(lines: list[str]) -> tuple[str, list[str]]:
    for position, line in enumerate(lines[:4]):
        words = re.findall(r"[^\s,;|\"_]+", line.lower())
        known, rest = sum(word in HEADINGS for word in words), lines[position + 1 :]
        # A heading has only such words. Below a title it needs two: a class may be called "name".
        if known == len(words) > bool(position) and (known > 1 or _heads(words[0], rest)):
            return line, rest
        # Above rows that each have a cell with a number, it may have other words too.
        if (
            known
            and len(words) > 1
            and rest
            and not _has_number(line)
            and all(map(_has_number, rest))
        ):
            return line, rest
    return "", lines


def _heads(word: str, lines: list[str]) -> bool:
    """Above names, "index" is one of them, as a finger is."""
    is_numbered = all(re.search("[0-9]", line) for line in lines)
    return word not in ("id", "index", "idx") or is_numbered


def _has_number(line: str) -> bool:
    return any(whole_number(cell.strip('" ')) is not None for cell in re.split(r"[,;|\t]", line))


def _as_tables(heading: str, lines: list[str]) -> list[_Table]:
    """Each way in which all lines fall into the same columns."""
    tables = []
    for mark in "\t;,|":
        if lines and all(mark in line for line in lines):
            try:
                titles, *rows = csv.reader([heading, *lines], delimiter=mark, skipinitialspace=True)
            except csv.Error:
                continue
            if len(rows) == len(lines) and len(set(map(len, rows))) == 1:
                tables.append(_Table(titles, [[c.strip() for c in row] for row in rows], mark))
    for pattern in (NUMBER_FIRST, NUMBER_LAST):
        matches = [pattern.fullmatch(line.replace('"', "")) for line in lines]
        rows = [list(match.groups()) for match in matches if match]
        # In "grade 0", "grade 1" the number is a part of the name.
        distinct = pattern is NUMBER_FIRST or len({name for name, _ in rows}) == len(rows)
        if rows and len(rows) == len(lines) and distinct:
            tables.append(_Table([], rows))
    return tables


def _by_index_column(path: Path, table: _Table) -> list[str] | None:
    """The rows' other cells, in the order of the column that numbers them from 0, if one does."""
    titles, rows, delimiter = table
    columns = {
        position: numbers
        for position, cells in enumerate(zip(*rows, strict=True))
        if (numbers := _numbers(cells))
    }
    if len(columns) == len(rows[0]) > 2:
        return None
    # pandas puts its own row numbers first, under no heading.
    own = titles[:1] == [""] and len(columns) > 1 and 0 in columns
    orders = {n: numbers for n, numbers in columns.items() if not (own and n == 0)}
    indices = [n for n, numbers in orders.items() if sorted(numbers) == list(range(len(rows)))]
    if len(columns) == len(rows[0]):
        indices = indices[:1]  # The other number is the name.
    if len({tuple(orders[n]) for n in indices}) > 1:
        raise InputError(
            f"{path} numbers its classes in {len(indices)} ways.\nKeep only the model's numbers."
        )
    if indices:
        dropped = {indices[0], 0} if own else {indices[0]}
        ordered = sorted(zip(orders[indices[0]], rows, strict=True))
        return [
            delimiter.join(c for n, c in enumerate(row) if c and n not in dropped)
            for _, row in ordered
        ]
    for position, numbers in orders.items():
        is_index = position < len(titles) and re.search("index|idx", titles[position].lower())
        from_one = sorted(numbers) == list(range(1, len(rows) + 1))
        # Sorted as text is how ImageFolder orders names that begin with a number.
        in_order = numbers in (sorted(set(numbers)), sorted(set(numbers), key=str))
        if (is_index or from_one) and not in_order:
            raise InputError(
                f"{path} numbers its classes {listing(numbers, 4)}, which is neither the order of "
                "its lines nor a count from 0.\nNumber them from 0, or sort the lines as the "
                "model's outputs."
            )
    return None


def _numbers(cells: Sequence[str]) -> list[int] | None:
    numbers = [number for cell in cells if (number := whole_number(cell)) is not None]
    return numbers if len(numbers) == len(cells) else None


def _from_structure(path: Path, content: Any) -> list[str]:
    if isinstance(content, dict):
        content = content.get("id2label", content.get("names", content))
    if isinstance(content, dict):
        by_index = {str(key): name for key, name in content.items()}
        if all(type(index) is int for index in content.values()):
            by_index = {str(index): str(name) for name, index in content.items()}
        content = [by_index.get(str(index)) for index in range(len(content))]
    if not isinstance(content, list) or not all(isinstance(n, str | list) for n in content):
        raise InputError(
            f"{path} is not a class list.\nWrite a list of names, or a map from 0, 1, ... to names."
        )
    rows = [[name] if isinstance(name, str) else list(map(str, name)) for name in content]
    widths = set(map(len, rows))
    is_table = len(widths) == 1 and min(widths) > 1
    return (is_table and _by_index_column(path, _Table([], rows))) or [
        " ".join(row) for row in rows
    ]
