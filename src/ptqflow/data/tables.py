"""Tables that name files, and may label them: CSV, TSV, or `name label` on each line."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Generic, NamedTuple, TypeVar

from ptqflow.base.errors import InputError, listing
from ptqflow.data.text import Row, folded, read_rows

T = TypeVar("T")

FILE_HEADINGS = re.compile(r".*(file|image|path).*", re.IGNORECASE)
LABEL_HEADINGS = ("label", "class", "category", "target", "synset")


class Line(NamedTuple):
    where: str
    file: str
    label: str | None


def read_table(path: Path, is_file: Callable[[str], bool]) -> list[Line]:
    """The file column is the one that names most files. Rows above its first are headings."""
    rows = [_split(row, is_file) for row in read_rows(path)]
    width = max((len(row.cells) for row in rows), default=0)
    table = [row.cells + [""] * (width - len(row.cells)) for row in rows]
    hits = [
        [bool(cell) and is_file(cell) for cell in column] for column in zip(*table, strict=True)
    ]
    if not any(map(any, hits)):
        sample = listing((repr(row.cells[0]) for row in rows), 3) or "nothing"
        raise InputError(
            f"{path} names none of the data's files; it lists {sample}.\n"
            "Write a file's name on each line, relative to the list or to the data folder."
        )
    # Row numbers and labels can match files named 0.png, 1.png: cells with an extension win.
    dotted = [
        sum(
            hit and PurePosixPath(cell).suffix[1:2].isalpha()
            for hit, cell in zip(*pair, strict=True)
        )
        for pair in zip(hits, zip(*table, strict=True), strict=True)
    ]
    headed = [bool(FILE_HEADINGS.fullmatch(cell)) for cell in table[0]]
    files = max(range(width), key=lambda n: (dotted[n], headed[n] and any(hits[n]), sum(hits[n])))
    first = hits[files].index(True)
    suffix = PurePosixPath(table[first][files]).suffix.lower()
    while suffix and first and table[first - 1][files].lower().endswith(suffix):
        first -= 1
    labels = _label_column(path, table[first:], table[first - 1] if first else None, files)
    return [
        Line(
            f"{path}, line {row.line}",
            cells[files],
            None if labels is None else cells[labels] or None,
        )
        for row, cells in zip(rows[first:], table[first:], strict=True)
        if not (first and cells == table[first - 1])
    ]


def _split(row: Row, is_file: Callable[[str], bool]) -> Row:
    """A line with no delimiter is a name, or a name and then a label. Either may hold spaces."""
    text = row.cells[0]
    if len(row.cells) > 1 or is_file(text):
        return row
    cuts = [(text[: gap.start()], text[gap.end() :]) for gap in re.finditer(r"\s+", text)]
    cut = next((cut for cut in reversed(cuts) if is_file(cut[0])), cuts[-1] if cuts else (text,))
    return Row(row.line, list(cut))


def _label_column(
    path: Path, body: list[list[str]], heading: list[str] | None, files: int
) -> int | None:
    others = [n for n in range(len(body[0])) if n != files and any(cells[n] for cells in body)]
    if len(others) <= 1:
        return others[0] if others else None
    for word in LABEL_HEADINGS:
        named = [n for n in others if heading and word in folded(heading[n]).split()]
        exact = [n for n in named if heading and folded(heading[n]) == word]
        if exact or named:
            return (exact or named)[0]
    raise InputError(
        f"{path} has {len(others)} columns that could be the label.\n"
        "Add a heading row, and call that column `label`."
    )


class FileIndex(Generic[T]):
    """Finds files by the end of their path, in any letter case, with or without the extension."""

    def __init__(self, files: Sequence[tuple[str, T]]) -> None:
        self._by_name: dict[str, list[tuple[list[str], T]]] = defaultdict(list)
        for name, item in files:
            parts = _parts(name)
            for key in {parts[-1].casefold(), PurePosixPath(parts[-1]).stem.casefold()}:
                self._by_name[key].append((parts, item))

    def __contains__(self, name: str) -> bool:
        return _parts(name)[-1].casefold() in self._by_name

    def find(self, name: str, where: str) -> T | None:
        wanted = _parts(name)

        def likeness(parts: list[str]) -> tuple[int, bool, bool]:
            pairs = zip(parts[-2::-1], wanted[-2::-1], strict=False)
            same = [a.casefold() == b.casefold() for a, b in pairs]
            shared = len(same) if all(same) else -1
            return shared, len(parts) == len(wanted), parts[-1] == wanted[-1]

        scored = [
            (likeness(parts), item) for parts, item in self._by_name.get(wanted[-1].casefold(), [])
        ]
        best = max((score for score, _ in scored), default=(-1,))
        if best[0] < 0:
            return None
        matches = [item for score, item in scored if score == best]
        if len(matches) > 1:
            raise InputError(
                f"{where}: {name!r} fits {len(matches)} files.\nWrite its folder as well."
            )
        return matches[0]


def _parts(name: str) -> list[str]:
    clean = unicodedata.normalize("NFC", name).replace("\\", "/")
    return [part for part in clean.split("/") if part not in ("", ".")] or [""]
