"""List the samples of a folder, a glob, a list file or a single file, without reading them."""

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
from ptqflow.data.files.tables import HEADER_SEARCH_ROWS, read_rows
from ptqflow.data.files.text import is_number
from ptqflow.data.labels.file_tables import read_file_table
from ptqflow.data.labels.yolo import is_dataset_yaml, split_sources
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import PathLike

log = logging.getLogger(__name__)

PICKLE_SUFFIXES = frozenset({".pkl", ".pickle", ".pt", ".pth"})
NOTE_NAME = re.compile(r"(readme|license|licence)\b", re.IGNORECASE)
LIST_SUFFIXES = frozenset({".txt", ".lst", ".list", *folders.TABLE_SUFFIXES})
# Folders beside a list in which its files may lie. Common Voice's are in `clips`.
SAMPLE_FOLDERS = ("clips", "wavs", "audio", "images")
# Matches a line that starts with an array file's path, of at most 260 characters as on Windows.
ARRAY_LINE = re.compile(r".{0,260}\.(npy|npz|bin|raw)\b", re.IGNORECASE)
# Only this much of a table is inspected to tell what it holds.
PEEKED_BYTES = 1 << 20


def list_entries(
    source: PathLike, any_files: bool = False, texts: bool = False, role: str = "calibration"
) -> list[Entry]:
    """List the samples at `source`.

    `any_files` accepts every file type, for a user's preprocessing function. `texts` says that the
    model takes text. `role` chooses the split of a YOLO data.yaml.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        entries = _relative_entries(folders.list_files(path), path)
        entries = entries if any_files else _without_masks(entries)
    elif path.is_file() and is_dataset_yaml(path) and not any_files:
        parts = [list_entries(part) for part in split_sources(path, role)]
        paths = [entry.path for part in parts for entry in part]
        return parts[0] if len(parts) == 1 else entries_of(paths)
    elif path.is_file() and path.suffix.lower() in LIST_SUFFIXES:
        if not any_files and (kind := _kind_of_rows(path, texts)):
            return [dataclasses.replace(_relative_entries([path], path.parent)[0], table_of=kind)]
        entries = _listed_entries(path)
        return entries if any_files else _all_samples(entries, source, texts)
    elif path.is_file():
        entries = _relative_entries([path], path.parent)
    elif glob.has_magic(str(path)):
        entries = _from_glob(path)
    else:
        raise InputError(f"{path} does not exist.\nGive a folder, table, list, glob, .npy or .npz.")
    if any_files and entries:
        return _of_commonest_type(entries)
    videos = [entry for entry in entries if entry.kind == "videos"]
    if not (samples := _binary_samples(entries) or _text_samples(entries, texts) or videos):
        raise _no_samples(source, entries)
    if videos and samples is not videos and not texts:
        example = (path / f"*{videos[0].path.suffix}").as_posix()
        log.warning("Reading the %s, not the videos. For those, give %s.", samples[0].kind, example)
    return _of_one_kind(samples, source)


def entries_of(paths: list[Path], texts: bool = False) -> list[Entry]:
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    entries = _relative_entries([path.absolute() for path in paths], root)
    return _all_samples(entries, "The list of paths", texts)


def _relative_entries(paths: list[Path], root: Path) -> list[Entry]:
    # Escape bytes that are not valid Unicode, since an entry's name is printed and stored as JSON.
    names = (path.relative_to(root).as_posix().encode(errors="backslashreplace") for path in paths)
    return [Entry(path, name.decode()) for path, name in zip(paths, names, strict=True)]


def _from_glob(pattern: Path) -> list[Entry]:
    first_wildcard = next(n for n, part in enumerate(pattern.parts) if glob.has_magic(part))
    # Path.glob would not follow linked folders.
    matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207
    files = sorted(path for path in map(Path, matches) if path.is_file())
    entries = _relative_entries(files, Path(*pattern.parts[:first_wildcard]))
    return [entry for entry in entries if not any(map(folders.is_clutter, entry.name.split("/")))]


def _without_masks(entries: list[Entry]) -> list[Entry]:
    """Leave out masks/7.png and images/7_mask.png if there is an images/7.jpg."""
    images = {e.name.lower().rpartition(".")[0]: e for e in entries if e.kind == "images"}
    names = "|".join([*folders.MASK_FOLDERS, "segmentationobject"])
    mask_folder, masks = re.compile(f"(?<![^/])({names})(?=/)"), set[Path]()
    for stem, entry in images.items():
        twins = {mask_folder.sub(f, stem.removesuffix("_mask")) for f in folders.IMAGE_FOLDERS}
        if any(twin != stem and twin in images for twin in twins):
            masks.add(entry.path)
    if masks:
        log.info("%d images are masks of the others, such as %s.", len(masks), min(masks))
    return [entry for entry in entries if entry.path not in masks]


def _of_commonest_type(entries: list[Entry]) -> list[Entry]:
    """Keep only the commonest file type, as a guess at which files the user's function reads."""
    by_suffix = ("other files", "texts")
    types = [e.path.suffix.lower() if e.kind in by_suffix else e.kind for e in entries]
    commonest = Counter(types).most_common(1)[0][0]
    return [entry for entry, type_ in zip(entries, types, strict=True) if type_ == commonest]


def _binary_samples(entries: list[Entry]) -> list[Entry]:
    """Return the images and arrays, or else the audio. Arrays may have been made from the audio."""
    tensors = [entry for entry in entries if entry.kind in ("images", "arrays", "raw dumps")]
    return tensors or [entry for entry in entries if entry.kind == "sounds"]


def _text_samples(entries: list[Entry], takes_text: bool) -> list[Entry]:
    """Return text files, or tables of numbers. READMEs and label tables are not samples."""
    files = [entry for entry in entries if entry.kind == "texts"]
    files = [entry for entry in files if not NOTE_NAME.match(entry.path.name)] or files
    names = {entry.path.name for entry in files}
    files = [entry for entry in files if not _is_label_table(entry.path, names)]
    if takes_text:
        return files
    tables = [e for e in files if folders.is_table(e.path) and _kind_of_rows(e.path, False)]
    return [dataclasses.replace(entry, table_of="arrays") for entry in tables]


def _is_label_table(path: Path, file_names: set[str]) -> bool:
    has_label_name = folders.is_table(path) and folders.LABEL_FILE.search(path.stem)
    rows = read_rows(path) if has_label_name else []
    return any(re.split(r"[/\\]", cell)[-1] in file_names for row in rows for cell in row.cells)


def _all_samples(entries: list[Entry], source: object, takes_text: bool) -> list[Entry]:
    """Raise if an explicitly listed file is not a sample, so that none is dropped silently."""
    other_kind = "texts" if takes_text else "videos"
    samples = _binary_samples(entries) or [entry for entry in entries if entry.kind == other_kind]
    if not samples or len(samples) < len(entries):
        paths = {entry.path for entry in samples}
        raise _no_samples(source, [entry for entry in entries if entry.path not in paths])
    return _of_one_kind(samples, source)


def _of_one_kind(samples: list[Entry], source: object) -> list[Entry]:
    if len(kinds := sorted({entry.kind for entry in samples})) > 1:
        example = (Path(str(source)) / f"*{samples[0].path.suffix}").as_posix()
        cause = f"{source} mixes {' and '.join(kinds)}."
        raise InputError(f"{cause}\nChoose one with a glob, such as {example}.")
    return samples


def _no_samples(source: object, others: list[Entry]) -> InputError:
    suffixes = sorted({entry.path.suffix.lower() or entry.path.name for entry in others})
    content = f"files that are not samples ({listing(suffixes, 4)})" if suffixes else "no files"
    pickles = " Pickles are never loaded." if PICKLE_SUFFIXES.intersection(suffixes) else ""
    return InputError(
        f"{source} holds {content}.{pickles}\n"
        "Samples are images, videos, recordings, .npy or .npz arrays, .bin, .rgb or .raw dumps, "
        "tables of numbers, or texts for a model that takes token ids."
    )


def _kind_of_rows(path: Path, takes_text: bool) -> str:
    """Return "texts" or "arrays" if the rows are the samples, and "" if they name files."""
    if path.suffix.lower() == ".parquet":
        lines = [" ".join(row.cells) for row in read_rows(path, MAX_TEXT_BYTES)]
    else:
        # Take any encoding here, so that a broken file fails when it is read and can be skipped.
        with path.open("rb") as file:
            lines = file.read(PEEKED_BYTES).replace(b"\0", b"").decode("latin-1").splitlines()
    # Keep enough lines to get past any title and header, so that the last line kept is data.
    lines = [line for line in lines if re.search(r"\w", line)][: 2 * HEADER_SEARCH_ROWS]
    cells = re.findall(r'[^\s,;|"\[\]{}:]+', lines[-1]) if lines else []
    if takes_text:
        return _kind_for_text_model(path, lines, cells)
    if not any(map(is_number, cells)) or any(map(folders.SAMPLE_NAME.search, lines)):
        return ""
    # The numbers may be file names: Kaggle's and Pascal VOC's lists omit the extension.
    return "" if "ImageSets" in path.parts or _file_finder(path)(cells[0]) else "arrays"


def _kind_for_text_model(path: Path, lines: list[str], last_cells: list[str]) -> str:
    """Return "arrays" for a table of token ids, "" for a list of files, and otherwise "texts"."""
    suffix = path.suffix.lower()
    says_text = suffix == ".txt" or re.search("text|sentence", "".join(lines), re.IGNORECASE)
    if len(last_cells) > 1 and all(map(is_number, last_cells)) and not says_text:
        return "arrays"
    # Take it as a list of files if over a third of the lines name an array file. That tolerates a
    # header in a list, and a stray mention of an .npy file in prose.
    names_arrays = 3 * sum(bool(ARRAY_LINE.match(line)) for line in lines) > len(lines)
    return "" if names_arrays or suffix in (".lst", ".list") else "texts"


def _listed_entries(path: Path) -> list[Entry]:
    find = _file_finder(path)
    files = read_file_table(path, lambda name: find(name) is not None).files
    if missing := [f"{file.name!r} ({file.where})" for file in files if not find(file.name)]:
        cause = f"{len(missing)} listed files do not exist: {listing(missing, 3)}."
        raise InputError(f"{cause}\nCorrect or remove those lines.")
    return [
        Entry(file_path, file.name.replace("\\", "/"), label=file.label, origin=file.where)
        for file in files
        if (file_path := find(file.name))
    ]


def _file_finder(path: Path) -> Callable[[str], Path | None]:
    """Return a function that finds the file for a name in the list file at `path`.

    A name may be relative to the list's folder, the working folder, or a folder beside the list.
    """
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
