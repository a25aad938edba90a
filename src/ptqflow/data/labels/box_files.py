"""Find the detection boxes of a list of images, and hand each format to its reader."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import TABLE_SUFFIXES
from ptqflow.data.files.tables import NotATableError
from ptqflow.data.labels import nearby, yolo
from ptqflow.data.labels.boxes import Boxes, NamedBoxes
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.coco import read_coco
from ptqflow.data.labels.named_boxes import read_box_table, read_voc, voc_files
from ptqflow.data.labels.nearby import PROBED_SAMPLES, FileIndex, LabelFile, require_all
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

FORMATS = "a COCO .json file, a CSV of corners, or a folder of YOLO .txt or VOC .xml files"
AnyBoxes = Boxes | NamedBoxes
# Each image's name and boxes, or None for a file that holds no boxes.
Images = Sequence[tuple[str, AnyBoxes]] | None


@dataclass
class BoxReader:
    # The user's class list, in the order of the model's outputs.
    classes: Classes | None
    # The class lists found with the labels, such as COCO's categories. `read` appends to this list.
    class_lists: list[Classes]
    # Tells whether the model's output has scores for the given number of classes.
    has_class_count: Callable[[int], bool]
    # True if the user has a custom metric or postprocessing. Only YOLO files are then found
    # automatically, since the user's code may want the images' names as labels.
    has_custom_scoring: bool

    def read(self, entries: list[Entry], path: Path | None) -> Sequence[AnyBoxes] | None:
        """Return each image's boxes. `path` is the label file or folder that the user named."""
        if path and not path.is_dir():
            return self._from_files(entries, path)
        if any(files := yolo.label_files(entries, path)):
            has_classes = self.classes or self.class_lists or self.has_custom_scoring
            first_file = next(filter(None, files))
            if not has_classes and (classes := yolo.nearby_classes(entries[0].path, first_file)):
                self.class_lists.append(classes)
            return yolo.read_yolo(files, self.classes or next(iter(self.class_lists), None))
        if self.has_custom_scoring and not path:
            warn_of_unused_boxes(entries, nearby.OWN_SCORING)
            return None
        if voc_boxes := read_voc(entries, path):
            return voc_boxes
        if path:
            cause = f"{path} has no .txt or .xml file for any image, such as {entries[0].name}."
            raise InputError(f"{cause}\nGive the folder of the images' label files.")
        if (boxes := self._from_files(entries, None)) is None:
            _refuse_unread_labels(entries)
        return boxes

    def _from_files(self, entries: list[Entry], path: Path | None) -> list[AnyBoxes] | None:
        """Read `path`, or else the data folder's COCO files and box tables, if there are any."""
        samples = tuple((entry.name, position) for position, entry in enumerate(entries))
        boxes, sources, box_files = dict[int, AnyBoxes](), dict[int, Path](), list[Path]()
        for file in [LabelFile(path, samples)] if path else nearby.nearby_files(entries):
            images, classes = self._read_file(file, is_explicit=path is not None)
            if images is None:
                continue
            box_files.append(file.path)
            index = FileIndex(images)
            matched = {n: m for name, n in file.samples if (m := index.find(name, str(file.path)))}
            if not matched:
                continue
            if twice := matched.keys() & sources.keys():
                name, other = entries[min(twice)].name, sources[min(twice)]
                cause = f"Both {other} and {file.path} have boxes for {name}."
                raise InputError(f"{cause}\nName one of them in data.evaluation_labels.")
            boxes |= matched
            sources |= dict.fromkeys(matched, file.path)
            if classes:
                self.class_lists.append(classes)
            elif len(matched) < len(file.samples):
                # A table has a row for each box, so an image that it does not list has no boxes.
                _refuse_misspelled(file, [name for name, _ in images])
                boxes = {n: NamedBoxes([], [], str(file.path)) for _, n in file.samples} | boxes
        if not box_files:
            return None
        lack = f"{listing(dict.fromkeys(sources.values()) or box_files, 3)} has no entry"
        return require_all(entries, [boxes.get(n) for n in range(len(entries))], lack)

    def _read_file(self, file: LabelFile, is_explicit: bool) -> tuple[Images, Classes | None]:
        path, is_expected = file.path, is_explicit or file.has_label_name
        file.check_format()
        try:
            is_table = path.suffix.lower() in (*TABLE_SUFFIXES, ".txt")
            if is_table and (images := read_box_table(path)) is not None:
                return list(images.items()), None
        except NotATableError as error:
            if is_expected or "annotations" in error.content:
                return read_coco(error.content, path, self.classes, self.has_class_count)
        except InputError:
            if is_expected or path.suffix.lower() == ".csv":
                raise
        if is_explicit or path.name.startswith("_annotations"):
            raise InputError(f"{path} holds no boxes.\nGive {FORMATS}.")
        if file.has_label_name and "classes" not in path.stem:
            log.warning("%s holds no boxes, so it goes unused. Boxes are %s.", path, FORMATS)
        return None, None


def warn_of_unused_boxes(entries: list[Entry], reason: str) -> None:
    probed = entries[:PROBED_SAMPLES]
    files = yolo.label_files(probed, None) + voc_files(probed, None)
    if path := next(filter(None, files), None):
        log.warning("%s and the files like it go unused: %s.", path, reason)
    nearby.warn_of_unused(entries, reason)


def _refuse_misspelled(file: LabelFile, names: list[str]) -> None:
    """Refuse a table that names unknown images. A misspelled image would silently get no boxes."""
    index = FileIndex(file.samples)
    if unknown := [n for n in names if n not in index and not (file.path.parent / n).exists()]:
        cause = f"{file.path} has boxes for {listing(map(repr, unknown), 3)}, which the data lacks."
        raise InputError(f"{cause}\nCorrect those names, or remove their rows.")


def _refuse_unread_labels(entries: list[Entry]) -> None:
    """Refuse a .json beside an image, or a labels/ folder with no usable file for any image."""
    for entry in entries[:PROBED_SAMPLES]:
        *parallel, beside = yolo.label_paths(entry.path)
        if (file := beside.with_suffix(".json")).is_file():
            raise InputError(f"{file} is in a format that is not read.\nConvert it to {FORMATS}.")
        for folder in (path.parent for path in parallel):
            if any(folder.glob("*.txt")) or any(folder.glob("*.json")):
                cause = f"{folder} has no .txt file for any image, such as {entry.name}."
                raise InputError(f"{cause}\nName each file after its image.")
