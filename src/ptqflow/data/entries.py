"""List what a path holds, without reading it: a folder, a glob, a list file or one file."""

import glob
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptqflow.base.errors import InputError, listing
from ptqflow.base.files import PathLike
from ptqflow.data.arrays import ARRAY_SUFFIXES, DUMP_SUFFIXES
from ptqflow.data.images import IMAGE_SUFFIXES, is_clutter, list_files
from ptqflow.data.tables import read_table

LIST_SUFFIXES = frozenset({".txt", ".csv", ".tsv", ".lst", ".list"})
PICKLE_SUFFIXES = frozenset({".pkl", ".pickle", ".pt", ".pth"})
KINDS = {"pictures": IMAGE_SUFFIXES, "arrays": ARRAY_SUFFIXES, "raw dumps": DUMP_SUFFIXES}


@dataclass(frozen=True)
class Entry:
    """One sample, or one file of them until `row` picks one out."""

    path: Path
    # The path from the source's own folder, which is what gets stored.
    name: str
    row: int | None = None
    label: Any = None
    # The line or folder that the label came from, for messages.
    origin: str = ""

    @property
    def kind(self) -> str:
        suffix = self.path.suffix.lower()
        return next((kind for kind, suffixes in KINDS.items() if suffix in suffixes), "other files")


def list_entries(source: PathLike, any_files: bool = False) -> list[Entry]:
    """With `any_files`, files of any kind count."""
    path = Path(source).expanduser()
    if path.is_dir():
        entries = _named(list_files(path), path)
    elif path.is_file() and path.suffix.lower() in LIST_SUFFIXES:
        return _one_kind(_from_list(path), source, any_files, strict=True)
    elif path.is_file():
        entries = _named([path], path.parent)
    elif glob.has_magic(str(path)):
        entries = _from_glob(path)
    else:
        raise InputError(
            f"{path} does not exist.\nGive a folder, a list file, a glob, or an .npy or .npz file."
        )
    return _one_kind(entries, source, any_files, strict=False)


def entries_of(paths: list[Path], any_files: bool = False) -> list[Entry]:
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    entries = _named([path.absolute() for path in paths], root)
    return _one_kind(entries, "The list of paths", any_files, strict=True)


def _named(paths: list[Path], root: Path) -> list[Entry]:
    return [Entry(path, _printable(path.relative_to(root).as_posix())) for path in paths]


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _from_glob(pattern: Path) -> list[Entry]:
    fixed = next(n for n, part in enumerate(pattern.parts) if glob.has_magic(part))
    root = Path(*pattern.parts[:fixed])
    # Path.glob would not follow linked folders.
    matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207
    found = sorted(path for path in map(Path, matches) if path.is_file())
    return [e for e in _named(found, root) if not any(map(is_clutter, e.name.split("/")))]


def _from_list(path: Path) -> list[Entry]:
    """Names are relative to the list, to a folder of the list's name, or to the working folder."""

    def locate(name: str) -> Path | None:
        places = (
            root / name.replace("\\", "/") for root in (path.parent, path.with_suffix(""), Path())
        )
        return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113

    lines = [
        (line, locate(line.file)) for line in read_table(path, lambda name: bool(locate(name)))
    ]
    if missing := [f"{line.file!r} ({line.where})" for line, found in lines if not found]:
        raise InputError(
            f"{len(missing)} listed files do not exist: {listing(missing, 3)}.\n"
            "Correct or remove those lines."
        )
    return [
        Entry(found, line.file.replace("\\", "/"), label=line.label, origin=line.where)
        for line, found in lines
        if found
    ]


def _one_kind(entries: list[Entry], source: object, any_files: bool, strict: bool) -> list[Entry]:
    """Files of unknown kinds are passed over, unless they were named one by one (`strict`)."""
    known = [entry for entry in entries if entry.kind != "other files"]
    if any_files and entries:
        # A function may read any kind of file, so the commonest is taken to be the samples.
        counts = Counter(map(_family, entries))
        commonest = max(counts, key=counts.__getitem__)
        return entries if strict else [entry for entry in entries if _family(entry) == commonest]
    if not known or (strict and len(known) < len(entries)):
        suffixes = sorted(
            {e.path.suffix.lower() or e.path.name for e in entries if e.kind == "other files"}
        )
        cause = (
            f"holds files that are no samples ({listing(suffixes, 4)})"
            if suffixes
            else "holds no files"
        )
        pickles = " Pickles are never loaded." if PICKLE_SUFFIXES.intersection(suffixes) else ""
        raise InputError(
            f"{source} {cause}.{pickles}\n"
            "Samples are pictures, .npy or .npz arrays, or .bin, .rgb or .raw dumps."
        )
    if len(kinds := sorted({entry.kind for entry in known})) > 1:
        example = (Path(str(source)) / f"*{known[0].path.suffix}").as_posix()
        raise InputError(
            f"{source} mixes {' and '.join(kinds)}.\nChoose one with a glob, such as {example}."
        )
    return known


def _family(entry: Entry) -> str:
    return entry.path.suffix.lower() if entry.kind == "other files" else entry.kind
