"""Read a table of numbers as a model's inputs, with a sample in each row."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from ptqflow.data.files.folders import RECORD_SUFFIXES
from ptqflow.data.files.limits import MAX_TEXT_BYTES
from ptqflow.data.files.tables import Row, Table, read_records, read_rows
from ptqflow.data.files.text import folded, is_number
from ptqflow.data.samples import Arrays
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError, brief, listing

LABEL_NAMES = ("label", "labels", "target", "class", "y")
# Columns with these names are usually ids or labels, but could be features. They are dropped one
# group at a time, until the number of columns fits the model's input.
DROPPABLE_NAMES = (("id", "index", "idx"), ("target", "class"), ("y",))
GROUPED_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


def read_numbers(path: Path, ports: list[Port]) -> tuple[Arrays, list[Any] | None]:
    """Return the inputs and the labels. Several inputs take the columns named after them."""
    table, inputs = _read_table(path), [port for port in ports if not port.role]
    if all(folded(port.name) in table.header for port in inputs):
        positions = {port: table.header.index(folded(port.name)) for port in inputs}
        # A lone input takes the column of its name only if one cell can hold a whole sample.
        # Otherwise the match is a coincidence, as for an input "x" and the columns x, y and z.
        holds_lists = isinstance(table.rows[0].cells[positions[inputs[0]]], list)
        if len(inputs) > 1 or _sample_size(inputs[0]) == 1 or holds_lists:
            arrays = {port.name: _features(table, [n], port) for port, n in positions.items()}
            return arrays, _labels(table, list(positions.values()))
    if len(inputs) > 1:
        cause = f"{path} has no column for each of the inputs {listing(inputs)}."
        raise InputError(f"{cause}\nName the columns after them, or save the arrays as .npz.")
    features = _feature_positions(table, inputs[0])
    return {inputs[0].name: _features(table, features, inputs[0])}, _labels(table, features)


def _read_table(path: Path) -> Table:
    if path.suffix.lower() in RECORD_SUFFIXES:
        table = read_records(path, MAX_TEXT_BYTES)
    else:
        table = _parse_rows(path, read_rows(path, MAX_TEXT_BYTES))
    # Drop the empty columns that spreadsheets add.
    lines = [table.header, *(row.cells for row in table.rows)]
    kept = sorted({n for cells in lines for n, cell in enumerate(cells) if cell != ""})
    if not table.rows or not kept:
        raise InputError(f"{path} has no row of numbers.\nWrite a sample in each row.")
    if short := next((row for row in table.rows if len(row.cells) <= kept[-1]), None):
        cause = f"{path}, line {short.line} has {len(short.cells)} cells, and not {kept[-1] + 1}."
        raise InputError(f"{cause}\nFill every column, and quote numbers with a comma.")
    rows = [Row(line, [cells[n] for n in kept]) for line, cells in table.rows]
    _use_decimal_points(rows)
    return Table(path, [folded(table.header[n]) for n in kept if table.header], rows)


def _parse_rows(path: Path, rows: list[Row]) -> Table:
    """Split off any title and header. The last row shows which columns are numeric."""
    if all(len(row.cells) == 1 for row in rows):
        rows = [Row(line, cells[0].split()) for line, cells in rows]  # numpy.savetxt uses spaces.
    numeric = [n for n, cell in enumerate(rows[-1].cells if rows else ()) if is_number(cell)]

    def filled(row: Row) -> int:
        return sum(map(bool, row.cells))

    def is_data(row: Row) -> bool:
        # A row is data if it has numbers in most numeric columns. For a full row one number is
        # enough: a row with bad cells should raise an error later, and not pass as a header.
        count = sum(is_number(row.cells[n]) for n in numeric if n < len(row.cells))
        return 2 * count > len(numeric) or (count > 0 and filled(row) >= len(numeric))

    start = next((n for n, row in enumerate(rows) if is_data(row)), len(rows))
    has_header = start > 0 and filled(rows[start - 1]) >= len(numeric)
    if not has_header and start < len(rows) and _is_numeric_header(rows[start], rows[-1]):
        start += 1
    if start > 0 and filled(rows[start - 1]) == 1 and len(numeric) > 2:
        return Table(path, [], rows[start:])  # One cell above a wide table is a title.
    return Table.from_rows(path, rows, start)


def _is_numeric_header(row: Row, last_row: Row) -> bool:
    """Recognize a header of evenly spaced integers, such as pandas' 0, 1, 2.

    Other series, such as 400, 410, 420, count as a header only above data that has fractions.
    """
    names = [cell for cell in row.cells if cell and folded(cell) not in LABEL_NAMES]
    if len(names) < 3 or not all(map(str.isdecimal, names)):
        return False
    start, step = int(names[0]), int(names[1]) - int(names[0])
    is_even = step != 0 and names == [str(start + n * step) for n in range(len(names))]
    has_fractions = any(re.search(r"[0-9][.,][0-9]", cell) for cell in last_row.cells)
    return is_even and ((start, step) == (0, 1) or has_fractions)


def _use_decimal_points(rows: list[Row]) -> None:
    """Turn decimal commas into points: 1,5 becomes 1.5.

    Nothing changes if any number has a point, or if every comma could mark thousands, as in 1,234.
    """
    numbers = [cell for row in rows for cell in map(str, row.cells) if is_number(cell)]
    may_group = all(GROUPED_THOUSANDS.fullmatch(number) for number in numbers if "," in number)
    if may_group or any("." in number for number in numbers):
        return
    for _, cells in rows:
        cells[:] = [c.replace(",", ".") if type(c) is str and is_number(c) else c for c in cells]


def _sample_size(port: Port) -> int | None:
    """Return how many values one sample has, or None if the input's size is dynamic."""
    shape = port.shape or ()
    if len(shape) == 1:  # A fixed axis holds features, and a dynamic axis is the batch.
        return shape[0] if isinstance(shape[0], int) else 1
    fixed = [size for size in shape[1:] if isinstance(size, int)]
    return math.prod(fixed) if len(fixed) == len(shape) - 1 else None


def _feature_positions(table: Table, port: Port) -> list[int]:
    names, size = table.header, _sample_size(port)
    positions = list(range(len(table.rows[0].cells)))
    # For an input of batch x time x features, the whole table may be one sample.
    widths = (size, port.shape[-1] if port.shape and len(port.shape) > 2 else None)
    if names:
        positions = [n for n in positions if names[n] not in ("label", "labels")]
        if names[0] in ("", "unnamed: 0"):
            positions.remove(0)  # These are pandas' or R's row numbers.
        for droppable in DROPPABLE_NAMES:
            if len(positions) not in widths:
                positions = [n for n in positions if names[n] not in droppable]
    holds_lists = any(isinstance(cell, list) for cell in table.rows[0].cells)
    if not positions or (size and not holds_lists and len(positions) not in widths):
        count = len(positions)
        cause = f"{table.path} has {count} columns of numbers, but input {port} takes {size}."
        cure = "Keep only its features, in order, and a `label`. File names need their extensions."
        raise InputError(f"{cause}\n{cure}")
    return positions


def _features(table: Table, positions: list[int], port: Port) -> np.ndarray:
    columns = [[_value(table, row, n, port.dtype) for row in table.rows] for n in positions]
    if any(len({v.shape for v in column if isinstance(v, np.ndarray)}) > 1 for column in columns):
        raise InputError(f"The lists in {table.path} differ in length.\nSave each as an .npz file.")
    values, shape = np.column_stack(columns), port.shape or ()
    if values.ndim != 2 or values.shape[1] != _sample_size(port):
        return values
    if len(shape) == 1:
        return values if isinstance(shape[0], int) else values[:, 0]
    return values.reshape(len(values), *map(int, shape[1:]))


def _value(table: Table, row: Row, position: int, dtype: str) -> Any:
    cell, is_float = row.cells[position], dtype.startswith("float")
    try:
        if dtype == "str":
            return str(cell)
        if isinstance(cell, list):
            return np.array(cell, float if is_float else None)
        if is_float:
            return float(cell)
        # Go through a string, so that 1.5 is refused: int(1.5) would silently give 1.
        return int(cell if isinstance(cell, int) else re.sub(r"\.0*$", "", str(cell)))
    except (TypeError, ValueError, OverflowError):
        text, kind = brief(repr(cell), 40), "plain" if is_float else "whole"
        cause = f"{table.path}, line {row.line}, column {position + 1}: {text} is no {kind} number."
        cure = "Write numbers as 1234.5, with no unit or thousands separator, or as nan if missing."
        raise InputError(f"{cause}\n{cure}") from None


def _labels(table: Table, features: list[int]) -> list[Any] | None:
    names = ["" if n in features else name for n, name in enumerate(table.header)]
    position = next((names.index(name) for name in LABEL_NAMES if name in names), None)
    return None if position is None else list(map(_as_label, table.column(position)))


def _as_label(cell: Any) -> Any:
    if not is_number(str(cell)) or "," in str(cell):
        return cell or None
    number = float(cell)
    return None if math.isnan(number) else int(number) if number.is_integer() else number
