"""List what a path holds, without reading it: a folder, a glob, a list file or one file."""

import dataclasses
import functools
import glob
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from ptqflow.data.entries import Entry
from ptqflow.data.files import folders
from ptqflow.data.files.limits import MAX_TEXT_BYTES
from ptqflow.data.files.rows import read_rows
from ptqflow.data.files.text import is_number
from ptqflow.data.labels.dataset_yaml import is_dataset_yaml, split_sources
from ptqflow.data.labels.file_tables import read_table
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import PathLike

log = logging.getLogger(__name__)

LIST_SUFFIXES = frozenset({".txt", ".lst", ".list", *folders.TABLE_SUFFIXES})
PICKLE_SUFFIXES = frozenset({".pkl", ".pickle", ".pt", ".pth"})
# Recordings may lie beside the arrays that were made of them, and notes beside anything.
PRECEDENCE = (("images", "arrays", "raw dumps"), ("sounds",), ("texts",))
# For a model that takes text: a file that starts by naming arrays is a list of them.
NAMES_ARRAYS = re.compile(r"\.(npy|npz|bin|raw)\b", re.IGNORECASE)
NOTES = re.compile(r"(readme|license|licence)\b", re.IGNORECASE)
# Where the files of a list may lie beside it. Common Voice's are in clips.
SAMPLE_FOLDERS = ("clips", "wavs", "audio", "images")
PEEKED_BYTES, PEEKED_LINES, MAX_PATH = 1 << 20, 16, 260


def list_entries(
    source: PathLike, any_files: bool = False, texts: bool = False, role: str = "calibration"
) -> list[Entry]:
    """With `any_files`, files of any kind count. `texts` count for a model that takes them."""
    path = Path(source).expanduser()
    if path.is_dir():
        entries = _named(folders.list_files(path), path)
        entries = entries if any_files else _without_masks(entries)
    elif path.is_file() and is_dataset_yaml(path) and not any_files:
        parts = [list_entries(part) for part in split_sources(path, role)]
        return parts[0] if len(parts) == 1 else entries_of([e.path for own in parts for e in own])
    elif path.is_file() and path.suffix.lower() in LIST_SUFFIXES:
        if not any_files and (kind := _table_of(path, texts)):
            return [Entry(path, _printable(path.name), table_of=kind)]
        return _one_kind(_from_list(path), source, any_files, texts, strict=True)
    elif path.is_file():
        entries = _named([path], path.parent)
    elif glob.has_magic(str(path)):
        entries = _from_glob(path)
    else:
        raise InputError(
            f"{path} does not exist.\n"
            "Give a folder, a table or list, a glob, or an .npy or .npz file."
        )
    return _one_kind(entries, source, any_files, texts, strict=False)


def entries_of(paths: list[Path], texts: bool = False) -> list[Entry]:
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    entries = _named([path.absolute() for path in paths], root)
    return _one_kind(entries, "The list of paths", False, texts, strict=True)


def _table_of(path: Path, texts: bool) -> str:
    """What its first lines show a table to hold: texts, arrays, or else the names of files."""
    if path.suffix.lower() == ".parquet":
        start = [" ".join(row.cells) for row in read_rows(path, MAX_TEXT_BYTES)[:PEEKED_LINES]]
    else:
        with path.open("rb") as file:
            # Only digits and extensions are looked for, which any encoding keeps.
            lines = file.read(PEEKED_BYTES).replace(b"\0", b"").decode("latin-1").splitlines()
        start = [line for line in lines if re.search(r"\w", line)][:PEEKED_LINES]
    cells = re.findall(r'[^\s,;|"\[\]{}:]+', start[-1]) if start else []
    numbers = sum(map(is_number, cells))
    if not texts:
        is_list = any(map(folders.SAMPLE_NAME.search, start)) or "ImageSets" in path.parts
        return "arrays" if numbers and not (is_list or _locator(path)(cells[0])) else ""
    has_text = path.suffix.lower() == ".txt" or re.search("text|sentence", "".join(start), re.I)
    if numbers == len(cells) > 1 and not has_text:
        return "arrays"
    naming = sum(bool(NAMES_ARRAYS.search(line[:MAX_PATH])) for line in start)
    return (
        "texts" if path.suffix.lower() not in (".lst", ".list") and 3 * naming <= len(start) else ""
    )


def _without_masks(entries: list[Entry]) -> list[Entry]:
    """A data set's own folder holds its masks too: in a folder beside images, or as 7_mask.png."""
    pictures = {e.name.lower().rpartition(".")[0]: e for e in entries if e.kind == "images"}
    kinds = "|".join([*folders.MASK_FOLDERS, "segmentationobject"])
    folder, masks = re.compile(f"(?<![^/])({kinds})(?=/)"), set[Path]()
    for stem, entry in pictures.items():
        twins = {folder.sub(name, stem.removesuffix("_mask")) for name in folders.IMAGE_FOLDERS}
        if any(twin != stem and twin in pictures for twin in twins):
            masks.add(entry.path)
    if masks:
        log.info("%d pictures are masks of the others, such as %s.", len(masks), min(masks))
    return [entry for entry in entries if entry.path not in masks]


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
    return [e for e in _named(found, root) if not any(map(folders.is_clutter, e.name.split("/")))]


def _locator(path: Path) -> Callable[[str], Path | None]:
    """A list's names are relative to it, to the working folder, or to a folder beside it."""
    own = [path.with_suffix(""), path.with_name(f"{path.stem}_images")]
    own += [path.parent / name for name in SAMPLE_FOLDERS]
    if (above := path.absolute().parent.parent).name == "ImageSets":
        own.append(above.parent / "JPEGImages")
    roots = list(filter(Path.is_dir, (path.parent, own[0], Path(), *own[1:])))
    # Kaggle's and Pascal VOC's lists leave out the extension.
    by_stem = defaultdict(list)
    for file in (file for folder in filter(Path.is_dir, own) for file in folder.iterdir()):
        if file.suffix.lower() in folders.SAMPLE_SUFFIXES:
            by_stem[file.stem].append(file)

    @functools.cache
    def locate(name: str) -> Path | None:
        places = (os.path.join(root, name.replace("\\", "/")) for root in roots)  # noqa: PTH118
        only = by_stem[name][0] if len(by_stem.get(name, ())) == 1 else None
        return next(map(Path, filter(os.path.isfile, places)), only)

    return locate


def _from_list(path: Path) -> list[Entry]:
    locate = _locator(path)
    table = read_table(path, lambda name: bool(locate(name)))
    lines = [(line, locate(line.file)) for line in table.lines]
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


def _one_kind(
    entries: list[Entry], source: object, any_files: bool, texts: bool, strict: bool
) -> list[Entry]:
    """Files of unknown kinds are passed over, unless they were named one by one (`strict`)."""
    ranked = ([e for e in entries if e.kind in kinds] for kinds in PRECEDENCE[: 2 + texts])
    known = next(filter(None, ranked), [])
    if any_files and entries:
        # A function may read any kind of file, so the commonest is taken to be the samples.
        counts = Counter(map(_family, entries))
        commonest = max(counts, key=counts.__getitem__)
        return entries if strict else [entry for entry in entries if _family(entry) == commonest]
    if not strict and not (known and known[0].kind != "texts"):
        known = _without_notes([entry for entry in entries if entry.kind == "texts"])
        if not texts:
            tables = (e for e in known if e.path.suffix.lower() in folders.TABLE_SUFFIXES)
            known = [
                dataclasses.replace(entry, table_of="arrays")
                for entry in tables
                if _table_of(entry.path, False)
            ]
    if not known or (strict and len(known) < len(entries)):
        others = {entry.path for entry in entries} - {entry.path for entry in known}
        suffixes = sorted({path.suffix.lower() or path.name for path in others})
        cause = (
            f"holds files that are no samples ({listing(suffixes, 4)})"
            if suffixes
            else "holds no files"
        )
        pickles = " Pickles are never loaded." if PICKLE_SUFFIXES.intersection(suffixes) else ""
        raise InputError(
            f"{source} {cause}.{pickles}\n"
            "Samples are pictures, recordings, .npy or .npz arrays, .bin, .rgb or .raw dumps, "
            "tables of numbers, or texts for a model that takes token ids."
        )
    if len(kinds := sorted({entry.kind for entry in known})) > 1:
        example = (Path(str(source)) / f"*{known[0].path.suffix}").as_posix()
        raise InputError(
            f"{source} mixes {' and '.join(kinds)}.\nChoose one with a glob, such as {example}."
        )
    return known


def _without_notes(entries: list[Entry]) -> list[Entry]:
    """Among text files, a README is no sample, nor is the table that labels the others."""
    kept = [entry for entry in entries if not NOTES.match(entry.path.name)] or entries
    names = {entry.path.name for entry in kept}

    def labels_others(path: Path) -> bool:
        if path.suffix.lower() not in folders.TABLE_SUFFIXES or not folders.LABEL_FILE.search(
            path.stem
        ):
            return False
        cells = (cell for row in read_rows(path) for cell in row.cells)
        return any(re.split(r"[/\\]", cell)[-1] in names for cell in cells)

    return [entry for entry in kept if not labels_others(entry.path)]


def _family(entry: Entry) -> str:
    return entry.path.suffix.lower() if entry.kind in ("other files", "texts") else entry.kind
