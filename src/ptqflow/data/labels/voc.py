"""Boxes from Pascal VOC's XML files, one for each picture."""

from pathlib import Path
from xml.etree import ElementTree

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import list_files
from ptqflow.data.files.text import read_bytes, whole_number
from ptqflow.data.labels.boxes import NamedBoxes, from_corners
from ptqflow.data.labels.file_tables import FileIndex
from ptqflow.utils.errors import InputError, brief, listing

CORNERS = ("xmin", "ymin", "xmax", "ymax")
FOLDERS = ("Annotations", "annotations", "labels", "xmls")
# Far more than one picture's boxes take. The file is parsed whole.
MAX_XML_BYTES = 16 << 20


def voc_files(entries: list[Entry], folder: Path | None) -> list[Path | None]:
    """Without a `folder`, they are sought beside the pictures, then in a parallel folder."""
    if folder is None:
        places = {parent: _places(parent) for parent in {e.path.absolute().parent for e in entries}}
        return [_file_of(e.path, places[e.path.absolute().parent]) for e in entries]
    found = (path for path in list_files(folder) if path.suffix.lower() == ".xml")
    index = FileIndex([(path.relative_to(folder).as_posix(), path) for path in found])
    return [index.find(e.name.removesuffix(e.path.suffix), str(folder)) for e in entries]


def read_voc(entries: list[Entry], folder: Path | None) -> list[NamedBoxes] | None:
    files = voc_files(entries, folder)
    if not any(files):
        return None
    if missing := [entry.name for entry, file in zip(entries, files, strict=True) if not file]:
        raise InputError(
            f"{len(missing)} of {len(entries)} pictures have no VOC XML file: "
            f"{listing(missing, 3)}.\nAdd one for each, even with no object in it, or take the "
            "pictures out."
        )
    return [_read(file) for file in files if file]


def _places(pictures: Path) -> list[Path]:
    """For images/val: itself, annotations/val and images/annotations, if they exist."""
    near = [pictures / name for name in FOLDERS] + [pictures.parent / name for name in FOLDERS]
    mirrored = [pictures.parent.parent / name / pictures.name for name in FOLDERS]
    return [place for place in (pictures, *mirrored, *near) if place.is_dir()]


def _file_of(picture: Path, places: list[Path]) -> Path | None:
    files = (place / f"{picture.stem}{suffix}" for place in places for suffix in (".xml", ".XML"))
    return next(filter(Path.is_file, files), None)


def _read(path: Path) -> NamedBoxes:
    content = read_bytes(path, MAX_XML_BYTES)
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is not valid XML: {brief(error, 80)}.\nMend it, or save it as UTF-8."
        ) from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(
            f"{path} is no Pascal VOC file: it begins with <{root.tag}>, not <annotation>.\n"
            "Export the labels as VOC, COCO or YOLO."
        )
    height, width = (whole_number(root.findtext(f"size/{key}", "")) for key in ("height", "width"))
    boxes = NamedBoxes([], [], str(path), (height, width) if height and width else None)
    # Not its parts, such as a person's head, which have boxes of their own.
    for number, item in enumerate(root.findall("object"), 1):
        where = f"{path}, object {number}"
        if not (name := item.findtext("name", "").strip()):
            raise InputError(f"{where} has no name.\nGive its class in <name>.")
        box = from_corners([item.findtext(f"bndbox/{key}", "") for key in CORNERS], where)
        # As with COCO's crowds, a difficult object counts neither as found nor as missed.
        is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        boxes.add(name, box, is_difficult)
    return boxes
