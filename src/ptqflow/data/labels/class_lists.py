"""Read a file of class names, and return them in the order of the model's outputs."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptqflow.data.files import tables
from ptqflow.data.files.text import read_json_text, read_text, read_yaml, whole_number
from ptqflow.utils.errors import InputError, listing

INDEX_WORDS = frozenset({"id", "index", "idx"})
HEADER_WORDS = INDEX_WORDS.union(
    "class classes name names label labels category categories synset wnid".split()
)
# A class may be called "name", so a header is sought only below a short title.
MAX_TITLE_LINES = 3
# `0: cat` and `cat = 0`.
NUMBER_FIRST = re.compile(r"([0-9]+)\s*[:,;\t ]\s*(\S.*)")
NUMBER_LAST = re.compile(r"(.*[^\s:=])[\s:=]+([0-9]+)")


def read_class_list(path: Path) -> list[str]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _from_structure(path, read_json_text(path))
    if suffix in (".yaml", ".yml") and isinstance(content := read_yaml(path), dict | list):
        return _from_structure(path, content)
    return _from_lines(path)


def _from_structure(path: Path, content: Any) -> list[str]:
    """Take a list or a map, also from Hugging Face's `id2label` or Ultralytics' `names`."""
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
    return _by_index_column(path, rows) or [" ".join(row) for row in rows]


def _from_lines(path: Path) -> list[str]:
    """The lines are the classes in order, unless a column of indices gives another order."""
    lines = tables.IGNORED_LINE.sub("", read_text(path)).split("\n")
    lines = [line.strip() for line in lines if line.strip(",; \t")]
    top = range(min(len(lines), MAX_TITLE_LINES + 1))
    start = next((n + 1 for n in top if _is_header(lines, n)), 0)
    header = lines[start - 1] if start else ""
    lines = [line.strip(",;").strip() for line in lines[start:]]
    if delimiter := tables.find_delimiter("\n".join(lines)):
        rows = []
        with contextlib.suppress(InputError):  # Names may hold quotes that are not valid CSV.
            rows = [row.cells for row in tables.split_rows(path, "\n".join(lines), delimiter)]
        titles = [title.strip('" ') for title in header.split(delimiter)] if header else []
        if len(rows) == len(lines) and (names := _by_index_column(path, rows, titles, delimiter)):
            return names
    for pattern in (NUMBER_FIRST, NUMBER_LAST):
        matches = [pattern.fullmatch(line.replace('"', "")) for line in lines]
        rows = [list(match.groups()) for match in matches if match]
        # In "grade 0", "grade 1" the number is part of the name.
        has_names = pattern is NUMBER_FIRST or len({name for name, _ in rows}) == len(rows)
        if len(rows) == len(lines) and has_names and (names := _by_index_column(path, rows)):
            return names
    return [line.strip('"') for line in lines]


def _is_header(lines: list[str], position: int) -> bool:
    words, below = re.findall(r'[^\s,;|"_]+', lines[position].lower()), lines[position + 1 :]
    known = [word for word in words if word in HEADER_WORDS]
    if len(words) == 1 and known and position == 0:
        # Above lines with no number, "index" is a class, such as the finger.
        return words[0] not in INDEX_WORDS or all(re.search("[0-9]", line) for line in below)
    if len(words) < 2 or not known:
        return False
    # A header with unknown words too stands out as the only line without a number.
    stands_out = bool(below) and not _has_number(lines[position]) and all(map(_has_number, below))
    return known == words or stands_out


def _has_number(line: str) -> bool:
    return any(whole_number(cell.strip('" ')) is not None for cell in re.split(r"[,;|\t]", line))


def _by_index_column(
    path: Path, rows: list[list[str]], header: Sequence[str] = (), delimiter: str = " "
) -> list[str] | None:
    """Sort the rows by the column that counts them from 0, and join their other cells as names.

    Return None if the rows are not a table with such a column.
    """
    widths = set(map(len, rows))
    if len(widths) != 1 or (width := widths.pop()) < 2:
        return None
    columns = {}
    for position, cells in enumerate(zip(*rows, strict=True)):
        numbers = [number for cell in cells if (number := whole_number(cell)) is not None]
        if len(numbers) == len(rows):
            columns[position] = numbers
    has_only_numbers = len(columns) == width
    if has_only_numbers and width > 2:
        return None
    dropped = set()
    if header and not header[0] and 0 in columns and len(columns) > 1:
        # pandas writes its row numbers first, with no name. They are not class indices.
        dropped.add(0)
        del columns[0]
    indices = [n for n, numbers in columns.items() if sorted(numbers) == list(range(len(rows)))]
    if not indices:
        _refuse_unclear_order(path, columns, header)
        return None
    # In a table of two numbers, the second is the name.
    if not has_only_numbers and len({tuple(columns[n]) for n in indices}) > 1:
        raise InputError(
            f"{path} numbers its classes in {len(indices)} ways.\nKeep only the model's numbers."
        )
    dropped.add(indices[0])
    return [
        delimiter.join(cell for n, cell in enumerate(row) if cell and n not in dropped)
        for _, row in sorted(zip(columns[indices[0]], rows, strict=True))
    ]


def _refuse_unclear_order(path: Path, columns: dict[int, list[int]], header: Sequence[str]) -> None:
    """Indices that do not count from 0 are refused if they contradict the order of the lines."""
    for position, numbers in columns.items():
        is_index = position < len(header) and re.search("index|idx", header[position].lower())
        counts_from_one = sorted(numbers) == list(range(1, len(numbers) + 1))
        # torchvision's ImageFolder sorts numbers as text.
        is_sorted = numbers in (sorted(set(numbers)), sorted(set(numbers), key=str))
        if (is_index or counts_from_one) and not is_sorted:
            raise InputError(
                f"{path} numbers its classes {listing(numbers, 4)}, which is neither the order of "
                "its lines nor a count from 0.\nNumber them from 0, or sort the lines as the "
                "model's outputs."
            )
