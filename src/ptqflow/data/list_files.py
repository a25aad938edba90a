"""Read a list file, whose lines name the sample files, and tell it from a table of samples."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ptqflow.data.entries import Entry
from ptqflow.data.files import folders
from ptqflow.data.files.limits import MAX_LABEL_BYTES, MAX_TEXT_BYTES
from ptqflow.data.files.tables import HEADER_SEARCH_ROWS, read_rows
from ptqflow.data.files.text import is_number, read_text
from ptqflow.data.labels.file_tables import read_file_table
from ptqflow.utils.errors import InputError, listing

LIST_SUFFIXES = frozenset({".txt", ".lst", ".list", *folders.TABLE_SUFFIXES})
# Folders beside a list in which its files may lie. Common Voice's are in `clips`.
SAMPLE_FOLDERS = ("clips", "wavs", "audio", "images")
# A line that starts with an array's path, which Windows limits to 260 characters.
ARRAY_LINE = re.compile(r".{0,260}\.(npy|npz|bin|raw)\b", re.IGNORECASE)
# A whole corpus may be one line. Splitting only its start into cells bounds the memory.
MAX_LINE = 1 << 20


def kind_of_rows(path: Path, takes_text: bool) -> str:
    """Return "texts" or "arrays" if the rows are the samples, and "" if they name files."""
    max_bytes = MAX_TEXT_BYTES if takes_text else MAX_LABEL_BYTES
    if path.suffix.lower() in folders.RECORD_SUFFIXES:
        lines = [" ".join(row.cells) for row in read_rows(path, max_bytes)]
    else:
        lines = read_text(path, max_bytes).split("\n")
    # Enough lines to get past a title and a header, so that the last one is data.
    lines = [line[:MAX_LINE] for line in lines if re.search(r"\w", line)][: 2 * HEADER_SEARCH_ROWS]
    cells = re.findall(r'[^\s,;|"\[\]]+', lines[-1]) if lines else []
    if takes_text:
        return _kind_for_text_model(path, lines, cells)
    if not any(map(is_number, cells)) or any(map(folders.SAMPLE_NAME.search, lines)):
        return ""
    # Kaggle's and Pascal VOC's lists name their files by number, with no extension.
    return "" if "ImageSets" in path.parts or _file_finder(path)(cells[0]) else "arrays"


def _kind_for_text_model(path: Path, lines: list[str], last_cells: list[str]) -> str:
    """Such a model may also be given token ids, as a table or as a list of array files."""
    suffix = path.suffix.lower()
    says_text = suffix == ".txt" or re.search("text|sentence", "".join(lines), re.IGNORECASE)
    if len(last_cells) > 1 and all(map(is_number, last_cells)) and not says_text:
        return "arrays"
    # A text may mention such a file now and then, and a short list may be mostly title and header.
    names_arrays = 3 * sum(bool(ARRAY_LINE.match(line)) for line in lines) > len(lines)
    return "" if names_arrays or suffix in (".lst", ".list") else "texts"


def listed_entries(path: Path) -> list[Entry]:
    find = _file_finder(path)
    files = read_file_table(path, lambda name: find(name) is not None).files
    if missing := [f"{file.name!r} ({file.where})" for file in files if not find(file.name)]:
        raise InputError(
            f"{len(missing)} listed files do not exist: {listing(missing, 3)}.\n"
            "Correct or remove those lines."
        )
    return [
        Entry(file_path, file.name.replace("\\", "/"), label=file.label, origin=file.where)
        for file in files
        if (file_path := find(file.name))
    ]


def _file_finder(path: Path) -> Callable[[str], Path | None]:
    """A list's names are relative to the list, to the working folder, or to a folder beside it."""
    namesake = path.with_suffix("")
    beside = [path.with_name(f"{path.stem}_images"), *map(path.with_name, SAMPLE_FOLDERS)]
    if (above := path.absolute().parent.parent).name == "ImageSets":
        beside.append(above.with_name("JPEGImages"))
    roots = [folder for folder in (path.parent, namesake, Path(), *beside) if folder.is_dir()]
    by_stem = defaultdict(list)
    for folder in filter(Path.is_dir, (namesake, *beside)):
        for file in folder.iterdir():
            if file.suffix.lower() in folders.SAMPLE_SUFFIXES:
                by_stem[file.stem].append(file)

    @functools.cache
    def find(name: str) -> Path | None:
        # Unlike pathlib, os.path does not raise for a cell that is too long to be a path.
        places = (os.path.join(root, name.replace("\\", "/")) for root in roots)  # noqa: PTH118
        without_extension = by_stem[name][0] if len(by_stem.get(name, ())) == 1 else None
        return next(map(Path, filter(os.path.isfile, places)), without_extension)

    return find
