"""Boxes from one file for all pictures, in the formats of Roboflow and Hugging Face but COCO's."""

import re
from pathlib import Path
from typing import Any

from ptqflow.data.files.folders import RECORD_SUFFIXES, SAMPLE_NAME
from ptqflow.data.files.rows import read_records, read_rows
from ptqflow.data.files.text import folded, is_number, read_text, whole_number
from ptqflow.data.labels.boxes import NamedBoxes, from_corners
from ptqflow.utils.errors import InputError, brief

# For each of the file, the four corners and the class, in order of preference.
HEADINGS = (
    ("filename", "file", "filepath", "imagepath", "path", "imagename", "image", "imageid"),
    ("xmin", "x1"),
    ("ymin", "y1"),
    ("xmax", "x2"),
    ("ymax", "y2"),
    ("class", "label", "classname", "labelname", "category", "name", "classid"),
)
KERAS_BOX = re.compile(r"\s+((?:[-0-9.]+,){4}[0-9]+)(?!\S)")

Pictures = dict[str, NamedBoxes]


def read_box_table(path: Path) -> Pictures | None:
    """By each picture's name. None if the file holds no boxes."""
    if path.suffix.lower() not in RECORD_SUFFIXES:
        return (path.suffix.lower() == ".txt" and _from_keras_lines(path)) or _from_csv(path)
    keys, rows = read_records(path)
    if not {"objects", "annotations"}.intersection(keys):
        return _from_csv(path)
    pictures = Pictures()
    for line, cells in rows:
        record, where = dict(zip(keys, cells, strict=True)), f"{path}, entry {line}"
        try:
            boxes = _boxes_of(pictures, record.get("file_name") or record["image"], where)
            for name, (x, y, w, h) in _objects(record):
                boxes.add(str(name), from_corners([x, y, x + w, y + h], where))
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{where} has no boxes as Hugging Face or CreateML write them: it fails at "
                f"{brief(error, 60)}.\nExport the labels as COCO, VOC or YOLO."
            ) from error
    return pictures


def _boxes_of(pictures: Pictures, name: str, where: str) -> NamedBoxes:
    return pictures.setdefault(name.strip(), NamedBoxes([], [], where))


def _objects(record: dict[str, Any]) -> list[tuple[Any, list[float]]]:
    """Each class with its left, top, width and height."""
    if objects := record.get("objects"):
        names = objects["category"] if "category" in objects else objects["categories"]
        return list(zip(names, objects["bbox"], strict=True))
    found = []
    for item in record.get("annotations") or ():
        x, y, w, h = (item["coordinates"][key] for key in ("x", "y", "width", "height"))
        found.append((item["label"], [x - w / 2, y - h / 2, w, h]))
    return found


def _from_csv(path: Path) -> Pictures | None:
    """A row for each box. RetinaNet's files have no heading."""
    rows, columns = read_rows(path), list(range(len(HEADINGS)))
    for number, row in enumerate(rows):
        names = [folded(cell).replace(" ", "") for cell in row.cells]
        found = [[names.index(name) for name in own if name in names] for own in HEADINGS]
        if all(found):
            columns = [positions[0] for positions in found]
            rows = [below for below in rows[number + 1 :] if below.cells != row.cells]
            break
        if SAMPLE_NAME.search(row.cells[0]) and len(row.cells) == len(HEADINGS) and not number:
            if any(all(map(is_number, own.cells[1:5])) for own in rows if len(own.cells) > 5):
                break
            return None
    else:
        return None
    pictures = Pictures()
    for line, cells in rows:
        where = f"{path}, line {line}"
        file, *corners, name = (cells[n] if n < len(cells) else "" for n in columns)
        if not file or bool(name) != any(corners):
            raise InputError(f"{where} is no whole box.\nGive its file, its corners and its class.")
        boxes = _boxes_of(pictures, file, where)
        if name:
            boxes.add(name, from_corners(corners, where))
    if 0 < max((max(row[:4]) for own in pictures.values() for row in own.rows), default=0) <= 1:
        raise InputError(
            f"The boxes of {path} are shares of the picture, from 0 to 1.\nWrite them in pixels."
        )
    return pictures


def _from_keras_lines(path: Path) -> Pictures | None:
    """A picture and its boxes on each line: `a.jpg 10,20,30,40,0 ...`."""
    if not KERAS_BOX.search(text := read_text(path)):
        return None
    listed, pictures = path.with_name("_classes.txt"), Pictures()
    names = read_text(listed).strip().split("\n") if listed.is_file() else []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            where = f"{path}, line {number}"
            file, *parts = KERAS_BOX.split(line)
            if "".join(parts[1::2]).strip() or "," in file.rpartition(".")[2]:
                raise InputError(f"{where} has a broken box.\nWrite each as x1,y1,x2,y2,class.")
            boxes = _boxes_of(pictures, file, where)
            for *corners, label in (part.split(",") for part in parts[::2]):
                index = whole_number(label) or 0
                name = names[index].strip() if index < len(names) else label
                boxes.add(name, from_corners(corners, where))
    return pictures
