"""Detection labels, from COCO JSON or YOLO text files."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.base.errors import InputError, brief
from ptqflow.data.classes import Classes
from ptqflow.data.entries import Entry
from ptqflow.data.images import list_files
from ptqflow.data.tables import FileIndex
from ptqflow.data.text import read_json_text, read_text
from ptqflow.data.transform import Geometry


class Boxes(NamedTuple):
    """Rows of class, left, top, width, height and crowd flag. Unless `relative`, in pixels."""

    rows: list[list[float]]
    relative: bool

    def placed(self, at: Geometry) -> list[list[float]]:
        """The rows in the pixels of the model's input."""
        across = at.scaled_width / (1 if self.relative else at.width)
        down = at.scaled_height / (1 if self.relative else at.height)
        return [
            [label, x * across + at.left, y * down + at.top, w * across, h * down, crowd]
            for label, x, y, w, h, crowd in self.rows
        ]


def read_boxes(
    entries: list[Entry], labels: Path | None, classes: Classes | None
) -> list[Boxes] | None:
    """Without `labels`, YOLO files are sought in a parallel folder, then beside the pictures."""
    if labels is not None and not labels.is_dir():
        if labels.suffix.lower() != ".json":
            raise InputError(
                f"{labels} cannot hold boxes.\n"
                "Give a COCO .json file, or a folder of YOLO .txt files."
            )
        return _from_coco(entries, labels, classes)
    if labels is None:
        files = [_yolo_file(entry.path.absolute()) for entry in entries]
    else:
        index = FileIndex([(p.relative_to(labels).as_posix(), p) for p in list_files(labels)])
        files = [
            index.find(Path(e.name).with_suffix(".txt").as_posix(), str(labels)) for e in entries
        ]
        if not any(files):
            raise InputError(
                f"{labels} has no .txt file for any picture, such as {entries[0].name}.\n"
                "Give the folder whose files are named after the pictures."
            )
    # By YOLO's convention, a picture with no file has no objects.
    return [_from_yolo(file) if file else Boxes([], True) for file in files] if any(files) else None


def _yolo_file(picture: Path) -> Path | None:
    parts = list(picture.with_suffix(".txt").parts)
    places = [Path(*parts)]
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
        places.insert(0, Path(*parts))
    return next((place for place in places if place.is_file()), None)


def _from_yolo(path: Path) -> Boxes:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.startswith("#"):
            continue
        try:
            label, *values = map(float, line.split())
        except ValueError:
            label, values = -1, []
        if len(values) >= 6 and len(values) % 2 == 0:  # An outline, as segmentation sets have.
            xs, ys = values[::2], values[1::2]
            values = [
                (min(xs) + max(xs)) / 2,
                (min(ys) + max(ys)) / 2,
                max(xs) - min(xs),
                max(ys) - min(ys),
            ]
        if (
            len(values) != 4
            or not all(-0.01 <= v <= 1.01 for v in values)
            or label < 0
            or label % 1
        ):
            raise InputError(
                f"{path}, line {number}: {line.strip()[:60]!r} is no YOLO box.\n"
                "Write `class x_centre y_centre width height`, the last four between 0 and 1."
            )
        x, y, w, h = values
        rows.append([int(label), x - w / 2, y - h / 2, w, h, 0])
    return Boxes(rows, True)


def _from_coco(entries: list[Entry], path: Path, classes: Classes | None) -> list[Boxes]:
    """Without a class list, a category's index is its rank by id, as detectors are trained."""
    content: Any = read_json_text(path)
    try:
        categories = sorted(content["categories"], key=lambda category: category["id"])
        indices = {category["id"]: rank for rank, category in enumerate(categories)}
        names = {category["id"]: str(category.get("name")) for category in categories}
        rows: dict[object, list[list[float]]] = {image["id"]: [] for image in content["images"]}
        for item in content["annotations"]:
            key = item["category_id"]
            label = classes.index(names[key], str(path)) if classes else indices[key]
            x, y, w, h = map(float, item["bbox"])
            if not math.isfinite(x + y + w + h):
                raise ValueError(f"the box {item['bbox']}")
            rows[item["image_id"]].append([label, x, y, w, h, int(item.get("iscrowd", 0))])
        index = FileIndex([(image["file_name"], rows[image["id"]]) for image in content["images"]])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is no COCO detection file: it fails at {brief(error)}.\n"
            "It needs images, categories, and annotations with a bbox each."
        ) from error
    found = []
    for entry in entries:
        if (boxes := index.find(entry.name, str(path))) is None:
            raise InputError(
                f"{path} does not list {entry.name}.\nGive the file for these pictures."
            )
        found.append(Boxes(boxes, False))
    return found
