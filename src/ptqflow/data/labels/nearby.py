"""Find the files in and around a data folder that may hold labels, and match them to samples."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Generic, NamedTuple, TypeVar

from ptqflow.data.entries import Entry
from ptqflow.data.files import folders
from ptqflow.data.files.folders import LABEL_FILE, SPLIT_NAMES
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

UNREAD_SUFFIXES = frozenset({".xlsx", ".xls", ".ods", ".xml", ".mat"})
LABEL_FOLDERS = frozenset({"annotations", "labels", "meta", "metadata"})
# Files with such names hold predictions, or COCO's labels for tasks other than detection.
IGNORED_NAME = re.compile(r"submission|predict|captions|keypoints|panoptic|stuff_|image_info", re.I)
IF_LABELS = "If it labels this data, name it in data.evaluation_labels."
OWN_SCORING = "with a metric or postprocess of your own, name it in data.evaluation_labels"
# The number of samples used to test whether a folder holds their label files.
PROBED_SAMPLES = 8

T = TypeVar("T")


class LabelFile(NamedTuple):
    path: Path
    # For each sample that the file may label: its relative path, and its index among the entries.
    samples: tuple[tuple[str, int], ...]

    @property
    def has_label_name(self) -> bool:
        return bool(LABEL_FILE.search(self.path.stem))

    def check_format(self) -> None:
        if self.path.suffix.lower() in UNREAD_SUFFIXES:
            cure = "Save classes as CSV, and boxes as COCO, YOLO or a VOC file for each image."
            raise InputError(f"{self.path} is in a format that is not read.\n{cure}")


def nearby_files(entries: list[Entry]) -> list[LabelFile]:
    """Return the possible label files in every folder from the data folder down to the samples."""
    if len(entries) < 2:
        return []  # The user named one file, and not its folder.
    samples_in = defaultdict(list)
    for position, entry in enumerate(entries):
        for depth, folder in enumerate(entry.path.parents[: _depth(entry) + 1], 1):
            samples_in[folder].append(("/".join(entry.path.parts[-depth:]), position))
    scopes = {folder: tuple(samples) for folder, samples in samples_in.items()}
    paths, stems = {entry.path for entry in entries}, {entry.path.stem for entry in entries}
    files = []
    for folder, samples in scopes.items():
        for path in _candidates(folder, stems):
            # train.csv labels only the folder `train`, if there is one.
            files.append(LabelFile(path, scopes.get(folder / path.stem, samples)))
    return [file for file in files if file.path not in paths]


def warn_of_unused(entries: list[Entry], reason: str) -> None:
    if path := next((file.path for file in nearby_files(entries) if file.has_label_name), None):
        log.warning("%s goes unused: %s.", path, reason)


def warn_of_files_above(entries: list[Entry], logged: set[object]) -> None:
    """Warn of a likely label file in the data folder's parent.

    Such a file is never read, since it may label another split whose files have the same names.
    """
    if len(entries) < 2 or entries[0].origin:
        return
    root = entries[0].path.absolute().parents[_depth(entries[0])]
    tables = [path for path in _candidates(root.parent, set()) if path.suffix != ".txt"]
    likely = [path for path in tables if root.name in path.stem]
    likely += [path for path in tables if LABEL_FILE.search(path.stem) or path.stem in SPLIT_NAMES]
    if likely and likely[0] not in logged:
        logged.add(likely[0])
        log.warning("%s lies outside the data folder, and is not read. %s", likely[0], IF_LABELS)


def _depth(entry: Entry) -> int:
    """Count the folders between the data folder and the file. An entry from a list file has 0."""
    return 0 if entry.origin else entry.name.count("/")


def _candidates(folder: Path, sample_stems: set[str], descend: bool = True) -> Iterator[Path]:
    paths = sorted(folder.iterdir()) if os.access(folder, os.R_OK) else []
    stems_here = {path.stem for path in paths if path.suffix.lower() in folders.SAMPLE_SUFFIXES}
    for path in paths:
        suffix = path.suffix.lower()
        # A file named after a sample, like 7.txt for 7.jpg, is not a table of all samples.
        has_sample = path.stem in sample_stems or path.stem in stems_here
        is_for_one = has_sample and suffix in (".txt", ".json", ".xml")
        if is_for_one or folders.is_clutter(path.name) or IGNORED_NAME.search(path.stem):
            continue
        if descend and path.name.lower() in LABEL_FOLDERS and path.is_dir():
            yield from _candidates(path, sample_stems, descend=False)
        elif _may_hold_labels(path.stem.lower(), suffix):
            yield path


def _may_hold_labels(stem: str, suffix: str) -> bool:
    """Any table may hold labels. A text file or a spreadsheet needs a name like labels.txt."""
    if suffix == ".txt":
        return bool(LABEL_FILE.search(stem)) or stem in SPLIT_NAMES
    if suffix in UNREAD_SUFFIXES:
        return bool(LABEL_FILE.search(stem)) and stem != "metadata"
    return suffix in folders.TABLE_SUFFIXES


class FileIndex(Generic[T]):
    """Finds items by the end of their path, in any letter case, with or without the extension."""

    def __init__(self, files: Iterable[tuple[str, T]]) -> None:
        # A key is a file's name and then its folders, innermost first: ("7.jpg", "val", "images").
        # `_by_path` has the whole keys, and `_by_ending` has them with outer folders cut off.
        self._by_path: dict[tuple[str, ...], list[tuple[str, T]]] = defaultdict(list)
        self._by_ending: dict[tuple[str, ...], list[tuple[str, T]]] = defaultdict(list)
        for path, item in files:
            name, parents = _name_and_folders(path)
            for key in {name.casefold(), PurePosixPath(name).stem.casefold()}:
                self._by_path[key, *parents].append((name, item))
                for depth in range(len(parents)):
                    self._by_ending[key, *parents[:depth]].append((name, item))

    def __contains__(self, path: str) -> bool:
        """Tell whether any item has this file name, in whichever folder."""
        key = (_name_and_folders(path)[0].casefold(),)
        return key in self._by_path or key in self._by_ending

    def find(self, path: str, where: str) -> T | None:
        """Find an item by path. "a/7.jpg" finds the item data/a/7.jpg, or else the item 7.jpg."""
        name, parents = _name_and_folders(path)
        key = (name.casefold(), *parents)
        matches = self._by_path.get(key) or self._by_ending.get(key)
        while not matches and (key := key[:-1]):
            matches = self._by_path.get(key)
        if not matches:
            return None
        # Letter case decides only between files that differ in nothing else.
        matches = [match for match in matches if match[0] == name] or matches
        if len(matches) > 1:
            raise InputError(f"{where}: {path!r} fits {len(matches)} files.\nWrite its folder too.")
        return matches[0][1]


def files_named_after(entries: list[Entry], folder: Path, suffix: str) -> list[Path | None]:
    """Return each entry's label file from under `folder`: 7.txt for 7.jpg."""
    files = (path for path in folders.list_files(folder) if path.suffix.lower() == suffix)
    index = FileIndex((path.relative_to(folder).as_posix(), path) for path in files)
    return [index.find(Path(e.name).with_suffix(suffix).as_posix(), str(folder)) for e in entries]


def require_all(entries: list[Entry], labels: Sequence[T | None], lack: str) -> list[T]:
    """Raise if any label is None. `lack` starts the error message, as in "a.csv has no label"."""
    if missing := [e.name for e, label in zip(entries, labels, strict=True) if label is None]:
        cause = f"{lack} for {len(missing)} of {len(entries)} files: {listing(missing, 3)}."
        raise InputError(f"{cause}\nAdd one for each, or give a list of the files that have one.")
    return [label for label in labels if label is not None]


def _name_and_folders(path: str) -> tuple[str, list[str]]:
    clean = unicodedata.normalize("NFC", path).replace("\\", "/")
    *parents, name = [part for part in clean.split("/") if part not in ("", ".")] or [""]
    return name, [folder.casefold() for folder in reversed(parents)]
