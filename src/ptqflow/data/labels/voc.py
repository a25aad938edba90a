"""Read boxes from Pascal VOC's XML files, one for each image."""

import functools
from pathlib import Path
from xml.etree import ElementTree

from ptqflow.data.entries import Entry
from ptqflow.data.files.text import read_bytes, whole_number
from ptqflow.data.labels.boxes import NamedBoxes, from_corners
from ptqflow.data.labels.file_index import index_folder
from ptqflow.utils.errors import InputError, brief, listing

CORNERS = ("xmin", "ymin", "xmax", "ymax")
FOLDERS = ("Annotations", "annotations", "labels", "xmls")
# The file is parsed whole, so it needs a limit. One image's boxes take far less.
MAX_XML_BYTES = 16 << 20


def voc_files(entries: list[Entry], folder: Path | None) -> list[Path | None]:
    """Return each image's XML file: from `folder`, or else beside the image or in FOLDERS."""
    if folder is None:
        xml_folders = functools.cache(_xml_folders)
        return [_file_of(e.path, xml_folders(e.path.absolute().parent)) for e in entries]
    index = index_folder(folder, [".xml"])
    return [index.find(e.name.removesuffix(e.path.suffix), str(folder)) for e in entries]


def read_voc(entries: list[Entry], folder: Path | None) -> list[NamedBoxes] | None:
    files = voc_files(entries, folder)
    if not any(files):
        return None
    if missing := [entry.name for entry, file in zip(entries, files, strict=True) if not file]:
        raise InputError(
            f"{len(missing)} of {len(entries)} images have no VOC XML file: "
            f"{listing(missing, 3)}.\nAdd one for each, even with no object in it, or take the "
            "images out."
        )
    return [_read(file) for file in files if file]


def _xml_folders(images: Path) -> list[Path]:
    """For images/val, try that folder, then annotations/val, then folders in it and beside it."""
    near = [images / name for name in FOLDERS] + [images.parent / name for name in FOLDERS]
    mirrored = [images.parent.parent / name / images.name for name in FOLDERS]
    return [folder for folder in (images, *mirrored, *near) if folder.is_dir()]


def _file_of(image: Path, folders: list[Path]) -> Path | None:
    files = (folder / f"{image.stem}{suffix}" for folder in folders for suffix in (".xml", ".XML"))
    return next(filter(Path.is_file, files), None)


def _read(path: Path) -> NamedBoxes:
    content = read_bytes(path, MAX_XML_BYTES)
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is not valid XML: {brief(error, 80)}.\nMend it, or save it as UTF-8."
        ) from error
    # Tools differ in their namespaces and letter case.
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(
            f"{path} is not a Pascal VOC file: it begins with <{root.tag}>, not <annotation>.\n"
            "Export the labels as VOC, COCO or YOLO."
        )
    height, width = (whole_number(root.findtext(f"size/{key}", "")) for key in ("height", "width"))
    boxes = NamedBoxes([], [], str(path), (height, width) if height and width else None)
    # An object's parts, such as a person's head, have boxes too, but are not scored.
    for number, item in enumerate(root.findall("object"), 1):
        where = f"{path}, object {number}"
        if not (name := item.findtext("name", "").strip()):
            raise InputError(f"{where} has no name.\nGive its class in <name>.")
        box = from_corners([item.findtext(f"bndbox/{key}", "") for key in CORNERS], where)
        # As with COCO's crowds, a difficult object counts neither as found nor as missed.
        is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        boxes.add(name, box, is_difficult)
    return boxes
