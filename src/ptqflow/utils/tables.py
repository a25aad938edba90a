"""Tables for the terminal and for spreadsheets."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

# A spreadsheet would evaluate a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    def as_text(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS)
        return f"'{cell}" if risky else cell

    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([as_text(cell) for cell in row] for row in rows)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)
