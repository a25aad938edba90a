"""Read all images' boxes from one table: CSV, Keras' lines, CreateML or Hugging Face's records."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ptqflow.data.files.folders import RECORD_SUFFIXES, SAMPLE_NAME
from ptqflow.data.files.tables import Row, Table, read_records, read_rows
from ptqflow.data.files.text import folded, is_number, numbered_lines, read_text, whole_number
from ptqflow.data.labels.boxes import NamedBoxes, from_corners, refuse_normalized
from ptqflow.utils.errors import InputError, brief

# The names of the columns of the file, the four corners and the class, in order of preference.
COLUMN_NAMES = (
    ("filename", "file", "filepath", "imagepath", "path", "imagename", "image", "imageid"),
    ("xmin", "x1"),
    ("ymin", "y1"),
    ("xmax", "x2"),
    ("ymax", "y2"),
    ("class", "label", "classname", "labelname", "category", "name", "classid"),
)
KERAS_BOX = re.compile(r"\s+((?:[-0-9.]+,){4}[0-9]+)(?!\S)")

BoxesByImage = dict[str, NamedBoxes]


def read_box_table(path: Path) -> BoxesByImage | None:
    """Return None if the file holds no boxes."""
    if path.suffix.lower() == ".txt" and KERAS_BOX.search(text := read_text(path)):
        return _from_keras_lines(path, text)
    if path.suffix.lower() in RECORD_SUFFIXES:
        table = read_records(path)
        if "objects" in table.header or "annotations" in table.header:
            return _from_records(table)
    return _from_box_rows(path, read_rows(path))


def _boxes_of(images: BoxesByImage, name: str, where: str) -> NamedBoxes:
    return images.setdefault(name.strip(), NamedBoxes([], [], where))


def _from_records(table: Table) -> BoxesByImage:
    images = BoxesByImage()
    for line, cells in table.rows:
        record, where = dict(zip(table.header, cells, strict=True)), f"{table.path}, entry {line}"
        try:
            boxes = _boxes_of(images, record.get("file_name") or record["image"], where)
            objects = [(str(name), [x, y, x + w, y + h]) for name, (x, y, w, h) in _objects(record)]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{where} has no boxes as Hugging Face or CreateML write them: it fails at "
                f"{brief(error, 60)}.\nExport the labels as COCO, VOC or YOLO."
            ) from error
        for name, corners in objects:
            boxes.add(name, from_corners(corners, where))
    return images


def _objects(record: dict[str, Any]) -> Iterator[tuple[Any, list[float]]]:
    """Yield each class with its left, top, width and height. CreateML gives a box's centre."""
    if objects := record.get("objects"):
        names = objects["category"] if "category" in objects else objects["categories"]
        yield from zip(names, objects["bbox"], strict=True)
        return
    for item in record.get("annotations") or ():
        x, y, w, h = (item["coordinates"][key] for key in ("x", "y", "width", "height"))
        yield item["label"], [x - w / 2, y - h / 2, w, h]


def _from_box_rows(path: Path, rows: list[Row]) -> BoxesByImage | None:
    """Read a table with a row for each box."""
    if (layout := _layout(rows)) is None:
        return None
    start, positions = layout
    table, images = Table.from_rows(path, rows, start), BoxesByImage()
    for row, file, *corners, name in zip(table.rows, *map(table.column, positions), strict=True):
        where = f"{path}, line {row.line}"
        if not file or bool(name) != any(corners):
            raise InputError(f"{where} is no whole box.\nGive its file, its corners and its class.")
        boxes = _boxes_of(images, file, where)
        if name:
            boxes.add(name, from_corners(corners, where))
    refuse_normalized([row[:4] for boxes in images.values() for row in boxes.rows], path)
    return images


def _layout(rows: list[Row]) -> tuple[int, list[int]] | None:
    """Return the index of the first data row, and the position of each of COLUMN_NAMES."""
    width = len(COLUMN_NAMES)
    if rows and len(rows[0].cells) == width and SAMPLE_NAME.search(rows[0].cells[0]):
        # RetinaNet's files have just these columns, and no header.
        corners = (row.cells[1:5] for row in rows if len(row.cells) >= width)
        return (0, list(range(width))) if any(all(map(is_number, c)) for c in corners) else None
    for index, row in enumerate(rows):
        header = [folded(cell).replace(" ", "") for cell in row.cells]
        matches = [[header.index(n) for n in names if n in header] for names in COLUMN_NAMES]
        if all(matches):
            return index + 1, [positions[0] for positions in matches]
    return None


def _from_keras_lines(path: Path, text: str) -> BoxesByImage:
    """Each line has an image and its boxes: `a.jpg 10,20,30,40,0 ...`."""
    class_file, images = path.with_name("_classes.txt"), BoxesByImage()
    names = read_text(class_file).strip().split("\n") if class_file.is_file() else []
    for number, line in numbered_lines(text):
        where = f"{path}, line {number}"
        # The parts alternate between a box and whatever follows it, which should be nothing.
        file, *parts = KERAS_BOX.split(line)
        if "".join(parts[1::2]).strip() or "," in file.rpartition(".")[2]:
            raise InputError(f"{where} has a broken box.\nWrite each as x1,y1,x2,y2,class.")
        boxes = _boxes_of(images, file, where)
        for *corners, label in (part.split(",") for part in parts[::2]):
            index = whole_number(label) or 0
            name = names[index].strip() if index < len(names) else label
            boxes.add(name, from_corners(corners, where))
    return images
