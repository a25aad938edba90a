"""List the samples of a folder, a glob, a list file or a single file, without reading them."""

import dataclasses
import glob
import logging
import os
import re
from collections import Counter
from pathlib import Path

from ptqflow.data.entries import Entry
from ptqflow.data.files import folders
from ptqflow.data.files.tables import read_rows
from ptqflow.data.labels.yolo import is_dataset_yaml, split_sources
from ptqflow.data.list_files import LIST_SUFFIXES, kind_of_rows, listed_entries
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import PathLike

log = logging.getLogger(__name__)

PICKLE_SUFFIXES = frozenset({".pkl", ".pickle", ".pt", ".pth"})
NOTE_NAME = re.compile(r"(readme|license|licence)\b", re.IGNORECASE)


def list_entries(
    source: PathLike, any_files: bool = False, texts: bool = False, role: str = "calibration"
) -> list[Entry]:
    """`any_files` is for a user's own reading function, and `texts` for a model that takes text.

    `role` selects the split of an Ultralytics data.yaml.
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
        if not any_files and (kind := kind_of_rows(path, texts)):
            return [dataclasses.replace(_relative_entries([path], path.parent)[0], table_of=kind)]
        entries = listed_entries(path)
        return entries if any_files else _all_samples(entries, source, texts)
    elif path.is_file():
        entries = _relative_entries([path], path.parent)
    elif glob.has_magic(str(path)):
        entries = _from_glob(path)
    else:
        raise InputError(
            f"{path} does not exist.\n"
            "Give a folder, a table or list, a glob, or an .npy or .npz file."
        )
    if any_files and entries:
        return _of_commonest_type(entries)
    if not (samples := _binary_samples(entries) or _text_samples(entries, texts)):
        raise _no_samples(source, entries)
    return _of_one_kind(samples, source)


def entries_of(paths: list[Path], texts: bool = False) -> list[Entry]:
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    entries = _relative_entries([path.absolute() for path in paths], root)
    return _all_samples(entries, "The list of paths", texts)


def _relative_entries(paths: list[Path], root: Path) -> list[Entry]:
    # A file name need not be valid Unicode, but an entry's name is printed and stored as JSON.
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
        twins = {
            mask_folder.sub(name, stem.removesuffix("_mask")) for name in folders.IMAGE_FOLDERS
        }
        if any(twin != stem and twin in images for twin in twins):
            masks.add(entry.path)
    if masks:
        log.info("%d images are masks of the others, such as %s.", len(masks), min(masks))
    return [entry for entry in entries if entry.path not in masks]


def _of_commonest_type(entries: list[Entry]) -> list[Entry]:
    """A user's function may read any type of file, so the commonest type is the samples'."""
    types = [
        e.path.suffix.lower() if e.kind in ("other files", "texts") else e.kind for e in entries
    ]
    commonest = Counter(types).most_common(1)[0][0]
    return [entry for entry, type_ in zip(entries, types, strict=True) if type_ == commonest]


def _binary_samples(entries: list[Entry]) -> list[Entry]:
    """Recordings are samples only if nothing else is, as they may be the arrays' originals."""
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
    return [
        dataclasses.replace(entry, table_of="arrays")
        for entry in files
        if entry.path.suffix.lower() in folders.TABLE_SUFFIXES and kind_of_rows(entry.path, False)
    ]


def _is_label_table(path: Path, file_names: set[str]) -> bool:
    if path.suffix.lower() not in folders.TABLE_SUFFIXES or not folders.LABEL_FILE.search(
        path.stem
    ):
        return False
    cells = (cell for row in read_rows(path) for cell in row.cells)
    return any(re.split(r"[/\\]", cell)[-1] in file_names for cell in cells)


def _all_samples(entries: list[Entry], source: object, takes_text: bool) -> list[Entry]:
    """Files that were named one by one must all be samples, so that none is dropped silently."""
    samples = _binary_samples(entries) or [e for e in entries if takes_text and e.kind == "texts"]
    if not samples or len(samples) < len(entries):
        paths = {entry.path for entry in samples}
        raise _no_samples(source, [entry for entry in entries if entry.path not in paths])
    return _of_one_kind(samples, source)


def _of_one_kind(samples: list[Entry], source: object) -> list[Entry]:
    if len(kinds := sorted({entry.kind for entry in samples})) > 1:
        example = (Path(str(source)) / f"*{samples[0].path.suffix}").as_posix()
        raise InputError(
            f"{source} mixes {' and '.join(kinds)}.\nChoose one with a glob, such as {example}."
        )
    return samples


def _no_samples(source: object, others: list[Entry]) -> InputError:
    suffixes = sorted({entry.path.suffix.lower() or entry.path.name for entry in others})
    content = f"files that are not samples ({listing(suffixes, 4)})" if suffixes else "no files"
    pickles = " Pickles are never loaded." if PICKLE_SUFFIXES.intersection(suffixes) else ""
    return InputError(
        f"{source} holds {content}.{pickles}\n"
        "Samples are images, recordings, .npy or .npz arrays, .bin, .rgb or .raw dumps, "
        "tables of numbers, or texts for a model that takes token ids."
    )
