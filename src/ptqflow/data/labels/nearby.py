"""Find the files in and around a data folder that may hold its labels."""

import functools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ptqflow.data.entries import Entry
from ptqflow.data.files import folders
from ptqflow.data.files.folders import LABEL_FILE, SPLIT_NAMES
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

UNREAD_SUFFIXES = frozenset({".xlsx", ".xls", ".ods", ".xml", ".mat"})
LABEL_FOLDERS = frozenset({"annotations", "labels", "meta", "metadata"})
# Names of a model's predictions, and of COCO's files for other tasks than detection.
IGNORED_NAME = re.compile(r"submission|predict|captions|keypoints|panoptic|stuff_|image_info", re.I)
OWN_SCORING = "with a metric or postprocess of your own, name it in data.evaluation_labels"
# To learn whether samples have a label file each, only this many are tried, which bounds the time.
PROBED_SAMPLES = 8


class LabelFile(NamedTuple):
    path: Path
    # Each sample that it may label: its path from the file's folder, and its position.
    samples: tuple[tuple[str, int], ...]

    @property
    def has_label_name(self) -> bool:
        return bool(LABEL_FILE.search(self.path.stem))

    def check_format(self) -> None:
        if self.path.suffix.lower() in UNREAD_SUFFIXES:
            raise InputError(
                f"{self.path} is in a format that is not read.\n"
                "Save classes as CSV, and boxes as COCO, YOLO or a VOC file for each image."
            )


def nearby_files(entries: list[Entry]) -> list[LabelFile]:
    """Return the candidates in every folder from the data folder down to the samples."""
    if len(entries) < 2:
        return []  # The user named one file, and not its folder.
    positions: dict[Path, list[int]] = defaultdict(list)
    for position, entry in enumerate(entries):
        for folder in entry.path.parents[: _depth(entry) + 1]:
            positions[folder].append(position)

    @functools.cache
    def samples_in(folder: Path) -> tuple[tuple[str, int], ...]:
        return tuple((entries[n].path.relative_to(folder).as_posix(), n) for n in positions[folder])

    paths, stems = {entry.path for entry in entries}, {entry.path.stem for entry in entries}
    # train.csv labels only the folder `train`, if there is one.
    return [
        LabelFile(
            path, samples_in(folder / path.stem if folder / path.stem in positions else folder)
        )
        for folder in positions
        for path in _candidates(folder, stems)
        if path not in paths
    ]


def warn_of_unused(entries: list[Entry], reason: str) -> None:
    if path := next((file.path for file in nearby_files(entries) if file.has_label_name), None):
        log.warning("%s goes unused: %s.", path, reason)


def warn_of_files_above(entries: list[Entry], logged: set[object]) -> None:
    """A file above the data folder is not read: it may label other samples of the same names."""
    if len(entries) < 2 or entries[0].origin:
        return
    root = entries[0].path.absolute().parents[_depth(entries[0])]
    likely = (
        path
        for path in _candidates(root.parent, set())
        if path.suffix != ".txt"
        and (LABEL_FILE.search(path.stem) or root.name in path.stem or path.stem in SPLIT_NAMES)
    )
    path = max(likely, key=lambda path: root.name in path.stem, default=None)
    if path and path not in logged:
        logged.add(path)
        log.warning(
            "%s lies outside the data folder, and is not read. If it labels this data, name it in "
            "data.evaluation_labels.",
            path,
        )


def _depth(entry: Entry) -> int:
    """Count the folders between the data folder and the file. Listed files have no data folder."""
    return 0 if entry.origin else entry.name.count("/")


def _candidates(folder: Path, sample_stems: set[str], descend: bool = True) -> Iterator[Path]:
    paths = sorted(folder.iterdir()) if os.access(folder, os.R_OK) else []
    stems_here = {path.stem for path in paths if path.suffix.lower() in folders.SAMPLE_SUFFIXES}
    for path in paths:
        suffix = path.suffix.lower()
        # 7.txt belongs to 7.jpg alone, and is not a table for all samples.
        is_for_one = suffix in (".txt", ".json", ".xml") and (
            path.stem in sample_stems or path.stem in stems_here
        )
        if is_for_one or folders.is_clutter(path.name) or IGNORED_NAME.search(path.stem):
            continue
        if descend and path.name.lower() in LABEL_FOLDERS and path.is_dir():
            yield from _candidates(path, sample_stems, descend=False)
        elif _may_hold_labels(path.stem.lower(), suffix):
            yield path


def _may_hold_labels(stem: str, suffix: str) -> bool:
    """Any table may. Other files count only if their names say so."""
    if suffix == ".txt":
        return bool(LABEL_FILE.search(stem)) or stem in SPLIT_NAMES
    if suffix in UNREAD_SUFFIXES:
        return bool(LABEL_FILE.search(stem)) and stem != "metadata"
    return suffix in folders.TABLE_SUFFIXES
