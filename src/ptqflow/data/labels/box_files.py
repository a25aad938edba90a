"""Find a split's boxes, in whichever format they are kept."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import TABLE_SUFFIXES
from ptqflow.data.files.rows import NoRowsError
from ptqflow.data.labels.box_tables import read_box_table
from ptqflow.data.labels.boxes import Boxes, NamedBoxes
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.coco import read_coco
from ptqflow.data.labels.dataset_yaml import classes_above
from ptqflow.data.labels.file_tables import FileIndex
from ptqflow.data.labels.nearby import OWN_SCORING, Nearby, nearby_files, warn_of_unused
from ptqflow.data.labels.voc import read_voc, voc_files
from ptqflow.data.labels.yolo import class_list, label_places, read_yolo, yolo_files
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

FORMATS = "a COCO .json file, a CSV of corners, or a folder of YOLO .txt or VOC .xml files"
AnyBoxes = Boxes | NamedBoxes


@dataclass
class BoxReader:
    # The user's list, in the order of the model's outputs.
    classes: Classes | None
    # The class lists that came with the labels. Reading adds to them.
    found: list[Classes]
    # Whether the model scores so many classes.
    has_class_count: Callable[[int], bool]
    # Then only YOLO's files are taken unasked, since the metric may expect the pictures' names.
    has_custom_scoring: bool

    def read(self, entries: list[Entry], path: Path | None) -> Sequence[AnyBoxes] | None:
        """`path` is where the user says that the labels are."""
        if path and not path.is_dir():
            samples = [(entry.name, position) for position, entry in enumerate(entries)]
            return self._from_files(entries, [Nearby(path, samples)], is_given=True)
        if any(files := yolo_files(entries, path)):
            if not (self.classes or self.found or self.has_custom_scoring):
                beside = classes_above(entries[0].path) or class_list(next(filter(None, files)))
                self.found += [beside] if beside else []
            return read_yolo(files, self.classes or next(iter(self.found), None))
        if self.has_custom_scoring and not path:
            warn_of_unused_boxes(entries, OWN_SCORING)
            return None
        if boxes := read_voc(entries, path):
            return boxes
        if path:
            raise InputError(
                f"{path} has no .txt or .xml file for any picture, such as {entries[0].name}.\n"
                "Give the folder whose files are named after the pictures."
            )
        if (listed := self._from_files(entries, nearby_files(entries))) is None:
            _refuse_others(entries)
        return listed

    def _from_files(
        self, entries: list[Entry], files: list[Nearby], is_given: bool = False
    ) -> list[AnyBoxes] | None:
        boxes, sources = dict[int, AnyBoxes](), dict[int, Path]()
        # A table with a row for each box leaves out the pictures that have none.
        empty, unrelated = dict[int, AnyBoxes](), list[Path]()
        for nearby in files:
            file = nearby.file
            pictures, classes = self._read_file(nearby, is_given)
            index = FileIndex(pictures or [])
            listed = {n: own for name, n in nearby.samples if (own := index.find(name, str(file)))}
            if not listed:
                unrelated += [] if pictures is None else [file]
                continue
            if twice := listed.keys() & boxes.keys():
                raise InputError(
                    f"Both {sources[min(twice)]} and {file} have boxes for "
                    f"{entries[min(twice)].name}.\nName one of them in data.evaluation_labels."
                )
            boxes, sources = boxes | listed, sources | dict.fromkeys(listed, file)
            if classes:
                self.found.append(classes)
            else:
                _refuse_misnamed(nearby, [name for name, _ in pictures or ()], len(listed))
                empty |= {n: NamedBoxes([], [], str(file)) for _, n in nearby.samples}
        if not boxes and not unrelated:
            return None
        boxes = empty | boxes
        if missing := [entry.name for n, entry in enumerate(entries) if n not in boxes]:
            raise InputError(
                f"{listing(dict.fromkeys(sources.values()) or unrelated, 3)} does not list "
                f"{listing(missing, 3)}.\nGive the file for these pictures."
            )
        return [boxes[n] for n in range(len(entries))]

    def _read_file(
        self, nearby: Nearby, is_given: bool
    ) -> tuple[Sequence[tuple[str, AnyBoxes]] | None, Classes | None]:
        """No pictures if it holds no boxes. Only COCO's files list their classes."""
        file, pictures = nearby.file, None
        nearby.check_format()
        try:
            if file.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
                pictures = read_box_table(file)
        except NoRowsError as error:
            if is_given or nearby.is_named or "annotations" in error.content:
                return read_coco(error.content, file, self.classes, self.has_class_count)
        except InputError:
            if is_given or nearby.is_named or file.suffix.lower() == ".csv":
                raise
        if pictures is None and (is_given or file.name.startswith("_annotations")):
            raise InputError(f"{file} holds no boxes.\nGive {FORMATS}.")
        if pictures is None and nearby.is_named and "classes" not in file.stem:
            log.warning("%s holds no boxes, so it goes unused. Boxes are %s.", file, FORMATS)
        return None if pictures is None else list(pictures.items()), None


def warn_of_unused_boxes(entries: list[Entry], reason: str) -> None:
    some = entries[:8]
    if file := next(filter(None, [*yolo_files(some, None), *voc_files(some, None)]), None):
        log.warning("%s and the files like it go unused: %s.", file, reason)
    warn_of_unused(entries, reason)


def _refuse_misnamed(nearby: Nearby, names: list[str], matched: int) -> None:
    """A picture that a table leaves out has no boxes, unless the table misspells its name."""
    if matched == len(nearby.samples):
        return
    index = FileIndex(nearby.samples)
    if lost := [n for n in names if n not in index and not (nearby.file.parent / n).exists()]:
        raise InputError(
            f"{nearby.file} has boxes for {listing(map(repr, lost), 3)}, which the data lacks, and "
            f"none for {len(nearby.samples) - matched} of its pictures.\n"
            "Correct those names, or remove their rows."
        )


def _refuse_others(entries: list[Entry]) -> None:
    """Labels in the usual places that no reader took."""
    for entry in entries[:8]:
        *parallel, beside = label_places(entry.path)
        if (file := beside.with_suffix(".json")).is_file():
            raise InputError(f"{file} is in a format that is not read.\nConvert it to {FORMATS}.")
        for folder in (place.parent for place in parallel):
            if any(folder.glob("*.txt")) or any(folder.glob("*.json")):
                raise InputError(
                    f"{folder} has no .txt file for any picture, such as {entry.name}.\n"
                    "Name each file after its picture."
                )
