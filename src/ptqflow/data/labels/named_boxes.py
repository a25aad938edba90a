"""Read boxes whose classes are names, in the VOC, CSV, Keras, CreateML or Hugging Face formats."""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import RECORD_SUFFIXES, SAMPLE_NAME
from ptqflow.data.files.limits import check_bytes, refusing
from ptqflow.data.files.tables import Row, Table, read_records, read_rows
from ptqflow.data.files.text import (
    folded,
    is_number,
    numbered_lines,
    read_text,
    whole_number,
)
from ptqflow.data.labels.boxes import NamedBoxes, refuse_normalized
from ptqflow.data.labels.nearby import files_named_after, require_all
from ptqflow.utils.errors import InputError

# Accepted names for six columns: the file, four coordinates and the class. Earlier names win.
COLUMN_NAMES = (
    ("filename", "file", "filepath", "imagepath", "path", "imagename", "image", "imageid"),
    ("xmin", "x1"),
    ("ymin", "y1"),
    ("xmax", "x2"),
    ("ymax", "y2"),
    ("class", "label", "classname", "labelname", "category", "name", "classid"),
)
KERAS_BOX = re.compile(r"\s+((?:[-0-9.]+,){4}[0-9]{1,9})(?!\S)")
# The empty coordinates and class that stand for an image with no boxes.
NO_BOX = [""] * 5
CORNERS = ("xmin", "ymin", "xmax", "ymax")
XML_FOLDERS = ("Annotations", "annotations", "labels", "xmls")
# The file is parsed whole, so it needs a limit. One image's boxes take far less.
MAX_XML_BYTES = 16 << 20


def read_box_table(path: Path) -> dict[str, NamedBoxes] | None:
    """Return each image's boxes by its name, or None if the file holds no boxes."""
    if (rows := _box_rows(path)) is None:
        return None
    images: dict[str, NamedBoxes] = {}
    for line, (file, *corners, name) in rows:
        where = f"{path}, line {line}"
        if not file or bool(name) != any(corner != "" for corner in corners):
            raise InputError(f"{where} is no whole box.\nGive its file, its corners and its class.")
        boxes = images.setdefault(file, NamedBoxes([], [], where))
        if name:
            boxes.add(name, corners, where)
    refuse_normalized([row[:4] for boxes in images.values() for row in boxes.rows], path)
    return images


def _box_rows(path: Path) -> Iterable[Row] | None:
    """Convert each table format to one row for each box: file, xmin, ymin, xmax, ymax, class."""
    if path.suffix.lower() == ".txt" and KERAS_BOX.search(text := read_text(path)):
        return _keras_rows(path, text)
    if path.suffix.lower() in RECORD_SUFFIXES:
        table = read_records(path)
        if "objects" in table.header or "annotations" in table.header:
            return _record_rows(table)
    rows, width = read_rows(path), len(COLUMN_NAMES)
    if rows and len(rows[0].cells) == width and SAMPLE_NAME.search(rows[0].cells[0]):
        # A RetinaNet CSV has no header, and has the six columns in the order of COLUMN_NAMES.
        corners = (row.cells[1:5] for row in rows if len(row.cells) >= width)
        has_boxes = any(all(map(is_number, cells)) for cells in corners)
        return _select(Table(path, [], rows), range(width)) if has_boxes else None
    for index, row in enumerate(rows):
        header = [folded(cell).replace(" ", "") for cell in row.cells]
        matches = [[header.index(n) for n in names if n in header] for names in COLUMN_NAMES]
        if all(matches):
            return _select(Table.from_rows(path, rows, index + 1), [match[0] for match in matches])
    return None


def _select(table: Table, positions: Iterable[int]) -> Iterator[Row]:
    for row, *cells in zip(table.rows, *map(table.column, positions), strict=True):
        yield Row(row.line, cells)


def _record_rows(table: Table) -> Iterator[Row]:
    cure = "Export the labels as COCO, VOC or YOLO."
    for line, cells in table.rows:
        record = dict(zip(table.header, cells, strict=True))
        cause = f"{table.path}, entry {line} has no boxes as Hugging Face or CreateML write them"
        with refusing(cause, cure, KeyError, TypeError, ValueError, AttributeError):
            file = (record.get("file_name") or record["image"]).strip()
            yield Row(line, [file, *NO_BOX])
            if objects := record.get("objects"):
                names = objects["category"] if "category" in objects else objects["categories"]
                for name, (x, y, w, h) in zip(names, objects["bbox"], strict=True):
                    yield Row(line, [file, x, y, x + w, y + h, str(name)])
                continue
            for item in record.get("annotations") or ():  # CreateML gives a box's centre.
                x, y, w, h = (item["coordinates"][key] for key in ("x", "y", "width", "height"))
                corners = x - w / 2, y - h / 2, x + w / 2, y + h / 2
                yield Row(line, [file, *corners, str(item["label"])])


def _keras_rows(path: Path, text: str) -> Iterator[Row]:
    """Read the Keras YOLO format, in which a line is `a.jpg x1,y1,x2,y2,class x1,y1,...`."""
    class_file = path.with_name("_classes.txt")
    names = read_text(class_file).strip().split("\n") if class_file.is_file() else []
    for number, line in numbered_lines(text):
        # `parts` alternates between a box and the text after it, which is empty in a valid line.
        file, *parts = KERAS_BOX.split(line.strip())
        if "".join(parts[1::2]).strip() or "," in file.rpartition(".")[2]:
            raise InputError(f"{path}, line {number} has a broken box.\nWrite x1,y1,x2,y2,class.")
        yield Row(number, [file, *NO_BOX])
        for *corners, label in (part.split(",") for part in parts[::2]):
            name = names[int(label)].strip() if int(label) < len(names) else label
            yield Row(number, [file, *corners, name])


def voc_files(entries: list[Entry], folder: Path | None) -> list[Path | None]:
    if folder:
        return files_named_after(entries, folder, ".xml")
    xml_folders, files = functools.cache(_xml_folders), []
    for image in (entry.path.absolute() for entry in entries):
        names = f"{image.stem}.xml", f"{image.stem}.XML"
        paths = (place / name for place in xml_folders(image.parent) for name in names)
        files.append(next(filter(Path.is_file, paths), None))
    return files


def read_voc(entries: list[Entry], folder: Path | None) -> list[NamedBoxes] | None:
    if not any(files := voc_files(entries, folder)):
        return None
    return list(map(_read_xml, require_all(entries, files, "There is no VOC XML file")))


def _xml_folders(images: Path) -> list[Path]:
    """List where XML files may be: for images/val, that folder, annotations/val and the like."""
    near = [folder / name for folder in (images, images.parent) for name in XML_FOLDERS]
    mirrored = [images.parent.parent / name / images.name for name in XML_FOLDERS]
    return [folder for folder in (images, *mirrored, *near) if folder.is_dir()]


def _read_xml(path: Path) -> NamedBoxes:
    errors = OSError, ElementTree.ParseError, ValueError, LookupError
    with refusing(f"{path} is not valid XML", "Mend it, or save it as UTF-8.", *errors):
        check_bytes(path, path.stat().st_size, MAX_XML_BYTES, "Keep one image's boxes in it.")
        root = ElementTree.parse(path).getroot()
    # Labelling tools differ in the namespace and letter case of tags, so drop both.
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        cause = f"{path} is not a Pascal VOC file: it begins with <{root.tag}>, not <annotation>."
        raise InputError(f"{cause}\nExport the labels as VOC, COCO or YOLO.")
    height, width = (whole_number(root.findtext(f"size/{key}", "")) for key in ("height", "width"))
    boxes = NamedBoxes([], [], str(path), (height, width) if height and width else None)
    # Read only top-level objects. Nested boxes, such as a person's head, are not scored.
    for number, item in enumerate(root.findall("object"), 1):
        where = f"{path}, object {number}"
        if not (name := item.findtext("name", "").strip()):
            raise InputError(f"{where} has no name.\nGive its class in <name>.")
        corners = [item.findtext(f"bndbox/{key}", "") for key in CORNERS]
        # A `difficult` object is ignored in scoring, like a COCO crowd region.
        is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        boxes.add(name, corners, where, is_difficult)
    return boxes
