"""Find the label files that lie in a data folder."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import (
    LABEL_FILE,
    SAMPLE_SUFFIXES,
    SPLIT_NAMES,
    TABLE_SUFFIXES,
    is_clutter,
)
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

OTHER_FORMATS = frozenset({".xlsx", ".xls", ".ods", ".xml", ".mat"})
LABEL_FOLDERS = frozenset({"annotations", "labels", "meta", "metadata"})
# What a model said, and COCO's files for other tasks than boxes.
NO_LABELS = re.compile(r"submission|predict|captions|keypoints|panoptic|stuff_|image_info", re.I)
OWN_SCORING = "with a metric or postprocess of your own, name it in data.evaluation_labels"


class Nearby(NamedTuple):
    file: Path
    # The samples that it may label: their paths from its folder, and their places in the list.
    samples: list[tuple[str, int]]

    @property
    def is_named(self) -> bool:
        """Whether its name says that it holds labels."""
        return bool(LABEL_FILE.search(self.file.stem))

    def check_format(self) -> None:
        if self.file.suffix.lower() in OTHER_FORMATS:
            raise InputError(
                f"{self.file} is in a format that is not read.\n"
                "Save classes as CSV, and boxes as COCO, YOLO or a VOC file for each picture."
            )


def nearby_files(entries: list[Entry]) -> list[Nearby]:
    """The tables in each folder from the source's own down to the samples."""
    if len(entries) < 2:
        return []  # One file was named, and not its folder.
    groups: dict[object, list[int]] = defaultdict(list)
    for position, entry in enumerate(entries):
        groups[os.path.dirname(entry.path), _depth(entry)].append(position)  # noqa: PTH120
    places: dict[Path, list[int]] = defaultdict(list)
    for positions in groups.values():
        first = entries[positions[0]]
        for folder in first.path.parents[: _depth(first) + 1]:
            places[folder] += positions
    paths = {str(entry.path) for entry in entries}
    stems = {entry.path.stem for entry in entries}
    found, samples = [], dict[Path, list[tuple[str, int]]]()
    for folder in places:
        for file in _tables(folder, stems):
            # train.csv is about the folder train, if there is one.
            scope = folder / file.stem if folder / file.stem in places else folder
            if str(file) in paths:
                continue
            if scope not in samples:
                names = (entries[n].path.relative_to(scope).as_posix() for n in places[scope])
                samples[scope] = list(zip(names, places[scope], strict=True))
            found.append(Nearby(file, samples[scope]))
    return found


def warn_of_unused(entries: list[Entry], reason: str) -> None:
    if file := next((own.file for own in nearby_files(entries) if own.is_named), None):
        log.warning("%s goes unused: %s.", file, reason)


def warn_of_files_above(entries: list[Entry], said: set[object]) -> None:
    """A file outside the folder may be for other samples of the same names, so it is not read."""
    root = entries[0].path.absolute().parents[_depth(entries[0])]
    files = _tables(root.parent, set()) if len(entries) > 1 and not entries[0].origin else ()
    named = (
        file
        for file in files
        if file.suffix != ".txt"
        and (LABEL_FILE.search(file.stem) or root.name in file.stem or file.stem in SPLIT_NAMES)
    )
    file = max(named, key=lambda file: root.name in file.stem, default=None)
    if file and file not in said:
        said.add(file)
        log.warning(
            "%s lies outside the data folder, and is not read. If it labels this data, name it in "
            "data.evaluation_labels.",
            file,
        )


def _depth(entry: Entry) -> int:
    """How many folders lie between the source and the file. A list's files may be anywhere."""
    return 0 if entry.origin else entry.name.count("/")


def _tables(folder: Path, stems: set[str], is_top: bool = True) -> Iterator[Path]:
    """Without the .txt and .json files that belong to one sample."""
    names = sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else []  # noqa: PTH208
    parts = [(name, *os.path.splitext(name)) for name in names if not is_clutter(name)]  # noqa: PTH122
    own = {stem for _, stem, suffix in parts if suffix.lower() in SAMPLE_SUFFIXES}
    for name, stem, suffix in parts:
        suffix = suffix.lower()
        if is_top and name.lower() in LABEL_FOLDERS and (folder / name).is_dir():
            yield from _tables(folder / name, stems, False)
        elif NO_LABELS.search(stem) or (
            suffix in (".txt", ".json", ".xml") and (stem in stems or stem in own)
        ):
            continue
        elif _may_hold_labels(stem.lower(), suffix):
            yield folder / name


def _may_hold_labels(stem: str, suffix: str) -> bool:
    """Other files than tables count only by their names."""
    if suffix == ".txt":
        return bool(LABEL_FILE.search(stem)) or stem in SPLIT_NAMES
    if suffix in OTHER_FORMATS:
        return bool(LABEL_FILE.search(stem)) and stem != "metadata"
    return suffix in TABLE_SUFFIXES
