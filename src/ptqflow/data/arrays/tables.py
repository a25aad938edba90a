"""A table of numbers as a model's inputs, with a sample in each row."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptqflow.data.files.folders import RECORD_SUFFIXES
from ptqflow.data.files.limits import MAX_TEXT_BYTES
from ptqflow.data.files.rows import Row, read_records, read_rows
from ptqflow.data.files.text import folded, is_number
from ptqflow.data.samples import Arrays
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError, brief, listing

LABELS = ("label", "labels")
# A feature may be called so too, so these are left out only where the model has no room for them.
OTHER_LABELS, IDS = ("target", "class", "y"), ("id", "index", "idx")
# As pandas and R head their row numbers.
UNNAMED = re.compile(r"(unnamed: 0)?")
GROUPED_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


class _Table(NamedTuple):
    path: Path
    # Empty if it has no heading.
    names: list[str]
    rows: list[Row]
    has_decimal_commas: bool = False

    def column(self, position: int, dtype: str) -> np.ndarray:
        if dtype == "str":
            return np.array([str(row.cells[position]) for row in self.rows])
        values = [self._number(row, position, dtype.startswith("float")) for row in self.rows]
        if len({np.shape(value) for value in values if isinstance(value, np.ndarray)}) > 1:
            raise InputError(
                f"The lists in {self.path} differ in length.\nSave each sample as an .npz file."
            )
        return np.array(values)

    def labels(self, position: int) -> list[Any]:
        cells = (row.cells[position] for row in self.rows)
        return [
            _as_label(self._with_point(cell)) if is_number(str(cell)) else cell or None
            for cell in cells
        ]

    def _with_point(self, cell: Any) -> Any:
        return cell.replace(",", ".") if self.has_decimal_commas and isinstance(cell, str) else cell

    def _number(self, row: Row, position: int, is_float: bool) -> Any:
        cell = self._with_point(row.cells[position])
        try:
            if isinstance(cell, list):
                return np.array(cell, float if is_float else None)
            if is_float:
                return float(cell)
            return int(re.sub(r"\.0*$", "", cell)) if isinstance(cell, str) else _whole(cell)
        except (TypeError, ValueError, OverflowError):
            raise InputError(
                f"{self.path}, line {row.line}, column {position + 1}: "
                f"{brief(repr(row.cells[position]), 40)} is no {'plain' if is_float else 'whole'} "
                "number.\nWrite numbers as 1234.5, with no unit or thousands separator, and a "
                "missing one as nan."
            ) from None


def read_numbers(path: Path, ports: list[Port]) -> tuple[Arrays, list[Any] | None]:
    """The inputs and the labels. Several inputs take the columns that are named after them."""
    table, needed = _read(path), [port for port in ports if not port.role]
    if all(folded(port.name) in table.names for port in needed):
        named = {p: table.names.index(folded(p.name)) for p in needed}
        columns = {port: table.column(n, port.dtype) for port, n in named.items()}
        # In x, y, z only one column happens to have the name of the input.
        if len(needed) > 1 or _width(needed[0]) == 1 or columns[needed[0]].ndim > 1:
            arrays = {
                port.name: _shaped(own[:, None] if own.ndim == 1 else own, port)
                for port, own in columns.items()
            }
            return arrays, _labels(table, set(named.values()))
    if len(needed) > 1:
        raise InputError(
            f"{path} has no column for each of the inputs {listing(needed)}.\n"
            "Head the columns with the inputs' names, or save the arrays as .npz."
        )
    port, chosen = needed[0], _feature_columns(table, needed[0])
    features = np.column_stack([table.column(n, port.dtype) for n in chosen])
    return {port.name: _shaped(features, port)}, _labels(table, set(chosen))


def _read(path: Path) -> _Table:
    if path.suffix.lower() in RECORD_SUFFIXES:
        names, rows = read_records(path, MAX_TEXT_BYTES)
    else:
        names, rows = _below_heading(read_rows(path, MAX_TEXT_BYTES))
    if not rows:
        raise InputError(f"{path} has no row of numbers.\nWrite a sample in each row.")
    # Spreadsheets add empty columns.
    kept = sorted({n for row in rows for n, cell in enumerate(row.cells) if cell != ""})
    width = max(kept[-1] + 1, max((n + 1 for n, name in enumerate(names) if name), default=0))
    names = names and [*map(folded, names), *[""] * width][:width]
    kept = sorted({*kept, *(n for n, name in enumerate(names) if name)})
    for row in rows:
        if len(row.cells) < width:
            raise InputError(
                f"{path}, line {row.line} has {len(row.cells)} cells, where the table has {width}."
                "\nGive each row all columns, and quote numbers that hold the delimiter."
            )
        row.cells[:] = [row.cells[n] for n in kept]
    return _Table(path, names and [names[n] for n in kept], rows, _has_decimal_commas(rows))


def _below_heading(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The heading is the last line above the first that has numbers where the last row has."""
    if all(len(row.cells) == 1 for row in rows):
        rows = [Row(line, cells[0].split()) for line, cells in rows]  # As numpy.savetxt writes.
    numeric = [n for n, cell in enumerate(rows[-1].cells if rows else ()) if is_number(cell)]

    def is_data(cells: list[str]) -> bool:
        # A row with a bad cell counts, so that it is refused and not passed over.
        filled = [cell for cell in cells if cell]
        count = sum(is_number(cells[n]) for n in numeric if n < len(cells))
        return 2 * count > len(numeric) or (count > 0 and len(filled) >= len(numeric))

    start = next((n for n, row in enumerate(rows) if is_data(row.cells)), len(rows))
    is_headed = start > 0 and sum(map(bool, rows[start - 1].cells)) >= len(numeric)
    start += not is_headed and start < len(rows) and _counts_columns(rows[start], rows[-1])
    heading = rows[start - 1].cells if start else []
    body = [row for row in rows[start:] if not heading or row.cells != heading]
    is_title = sum(map(bool, heading)) == 1 < len(numeric) - 1
    return [] if is_title else heading, body


def _counts_columns(first: Row, last: Row) -> bool:
    """As pandas' 0, 1, 2 do, or evenly spaced years or wavelengths above fractions."""
    names = [cell for cell in first.cells if cell and folded(cell) not in (*LABELS, *OTHER_LABELS)]
    if len(names) < 3 or not all(map(str.isdecimal, names)):
        return False
    start, step = int(names[0]), int(names[1]) - int(names[0])
    is_even = step != 0 and names == [str(start + n * step) for n in range(len(names))]
    has_fractions = any(re.search(r"[0-9][.,][0-9]", cell) for cell in last.cells)
    return is_even and ((start, step) == (0, 1) or has_fractions)


def _has_decimal_commas(rows: list[Row]) -> bool:
    """Not if all could group thousands, as in 1,234, or other numbers have points."""
    cells = [c for row in rows for c in row.cells if isinstance(c, str) and "," in c]
    if all(GROUPED_THOUSANDS.fullmatch(cell) or not is_number(cell) for cell in cells):
        return False
    return not any("." in c and is_number(c) for row in rows for c in map(str, row.cells))


def _width(port: Port) -> int | None:
    """How many values a sample has, if the model fixes that."""
    sizes = port.shape if port.shape and len(port.shape) == 1 else (port.shape or "??")[1:]
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) == len(sizes):
        return math.prod(fixed)
    return 1 if len(port.shape or ()) == 1 else None


def _feature_columns(table: _Table, port: Port) -> list[int]:
    names, width = table.names, _width(port)
    chosen = list(range(len(table.rows[0].cells)))
    # For an input such as batch x time x features, a whole table may be one sample.
    last = port.shape[-1] if port.shape and len(port.shape) > 2 else None
    if names:
        chosen = [n for n in chosen if names[n] not in LABELS]
        chosen = [n for n in chosen if n or not UNNAMED.fullmatch(names[n])]
        for aside in (IDS, OTHER_LABELS[:2], OTHER_LABELS):
            if len(chosen) not in (width, last):
                chosen = [n for n in chosen if names[n] not in aside]
    is_nested = any(isinstance(cell, list) for cell in table.rows[0].cells)
    if not chosen or (width and not is_nested and len(chosen) not in (width, last)):
        raise InputError(
            f"{table.path} has {len(chosen)} columns of numbers, but input {port} takes {width}.\n"
            "Keep the model's features, in its order, and head a column of labels `label`. A list "
            "of files needs their extensions."
        )
    return chosen


def _shaped(values: np.ndarray, port: Port) -> np.ndarray:
    shape = port.shape or ()
    if values.ndim != 2 or values.shape[1] != _width(port):
        return values
    if len(shape) == 1:
        return values if isinstance(shape[0], int) else values[:, 0]
    return values.reshape(len(values), *map(int, shape[1:]))


def _labels(table: _Table, taken: set[int]) -> list[Any] | None:
    free: Sequence[str] = ["" if n in taken else name for n, name in enumerate(table.names)]
    found = next((free.index(name) for name in (*LABELS, *OTHER_LABELS) if name in free), None)
    return None if found is None else table.labels(found)


def _as_label(cell: Any) -> Any:
    try:
        number = float(cell)
    except ValueError:
        return cell
    return None if math.isnan(number) else int(number) if number.is_integer() else number


def _whole(value: Any) -> int:
    if value != int(value):
        raise ValueError(value)
    return int(value)
