"""Read YOLO data sets: data.yaml, and a text file of boxes, polygons or poses for each image."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.entries import Entry
from ptqflow.data.files.folders import IMAGE_FOLDERS
from ptqflow.data.files.text import numbered_lines, read_text, read_yaml
from ptqflow.data.labels.boxes import Boxes
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.nearby import files_named_after
from ptqflow.utils.errors import InputError

# Labelling tools draw boxes slightly past the edge, so allow this fraction of the image's size.
MARGIN = 0.01
YAML_NAMES = ("data.yaml", "dataset.yaml")
CLASS_LISTS = ("classes.txt", "_darknet.labels", "obj.names")
# The data.yaml keys to try for each of ptqflow's splits. Calibration and tuning use `train`.
SPLITS = {"evaluation": ("val", "validation", "valid"), "test": ("test",)}


class _Row(NamedTuple):
    where: str
    text: str
    label: float
    values: list[float]


def label_files(entries: list[Entry], folder: Path | None) -> list[Path | None]:
    if folder:
        return files_named_after(entries, folder, ".txt")
    return [next(filter(Path.is_file, label_paths(e.path)), None) for e in entries]


def label_paths(image: Path) -> list[Path]:
    """For images/val/7.jpg, return labels/val/7.txt and then images/val/7.txt."""
    beside = image.absolute().with_suffix(".txt")
    parts = beside.parts
    last = max((n for n, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS), default=0)
    return [Path(*parts[:last], "labels", *parts[last + 1 :]), beside] if last else [beside]


def read_yolo(files: list[Path | None], classes: Classes | None) -> list[Boxes]:
    # By YOLO's convention, an image with no file has no objects.
    rows = [_read_rows(file) if file else [] for file in files]
    are_poses = _are_poses([row for file_rows in rows for row in file_rows if len(row.values) > 5])
    return [Boxes([_box(row, are_poses, classes) for row in file_rows], True) for file_rows in rows]


def _read_rows(path: Path) -> list[_Row]:
    rows = []
    for number, line in numbered_lines(read_text(path)):
        if not line.startswith("#"):
            try:
                label, *values = map(float, line.split())
            except ValueError:
                label, values = -1, []  # `_box` refuses this row.
            rows.append(_Row(f"{path}, line {number}", line.strip()[:60], label, values))
    return rows


def _are_poses(rows: list[_Row]) -> bool:
    """Return True for poses and False for polygons. One row alone may look like either."""
    if not rows:
        return False
    extras = [row.values[4:] for row in rows]
    # A pose is a box and then keypoints, each with x, y and a visibility of 0, 1 or 2. A polygon
    # can look like that by chance, so also require one of: an odd number of values, a visibility of
    # 2, or keypoints that lie inside their boxes.
    if all(len(extra) % 3 == 0 and set(extra[2::3]) <= {0, 1, 2} for extra in extras) and (
        any(len(extra) % 2 or 2 in extra[2::3] for extra in extras)
        or all(_fits_pose(row.values, 3) for row in rows)
    ):
        return True
    # Keypoints may also be bare x, y pairs. Such poses are hard to tell from polygons, so refuse
    # the data if all rows are equally long and at least half look like poses.
    if len(set(map(len, extras))) > 1 or len(extras[0]) % 2:
        return False
    like_poses = sum(_fits_pose(row.values, 2) and not _is_closed(row.values) for row in rows)
    if 2 * like_poses >= len(rows):
        cause = f"{rows[0].where} and the rows like it could be polygons, or boxes with keypoints."
        cure = "For keypoints, cut each row to five numbers. For polygons, repeat the first point."
        raise InputError(f"{cause}\n{cure}")
    return False


def _fits_pose(values: list[float], keypoint_size: int) -> bool:
    """Tell whether the values form a box inside the image, with most keypoints inside the box."""
    x, y, w, h = values[:4]
    if min(x - w / 2, y - h / 2) < -MARGIN or max(x + w / 2, y + h / 2) > 1 + MARGIN:
        return False
    # An unlabelled keypoint has zero or negative coordinates.
    xs, ys = values[4::keypoint_size], values[5::keypoint_size]
    points = [point for point in zip(xs, ys, strict=True) if max(point) > 0]
    inside = sum(max(abs(a - x) - w / 2, abs(b - y) - h / 2) <= MARGIN for a, b in points)
    return 2 * inside >= len(points)


def _is_closed(values: list[float]) -> bool:
    """Recognize a polygon that ends where it began, or the four corners of a rotated box."""
    if len(values) == 8:
        ax, ay, bx, by, cx, cy, dx, dy = values
        # A rectangle's diagonals share their midpoint.
        if max(abs(ax + cx - bx - dx), abs(ay + cy - by - dy)) < MARGIN / 2:
            return True
    return values[:2] == values[-2:]


def _box(row: _Row, are_poses: bool, classes: Classes | None) -> list[float]:
    values = row.values
    if len(values) > 5 and are_poses:
        values = values[:4]
    elif len(values) > 5 and len(values) % 2 == 0:
        xs, ys = values[::2], values[1::2]
        centre = [(min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2]
        values = [*centre, max(xs) - min(xs), max(ys) - min(ys)]
    in_range = all(-MARGIN <= value <= 1 + MARGIN for value in values)
    if len(values) != 4 or not in_range or row.label < 0 or row.label % 1:
        cure = "Write `class x_centre y_centre width height`, the last four between 0 and 1."
        raise InputError(f"{row.where}: {row.text!r} is no YOLO box.\n{cure}")
    if classes and row.label >= len(classes.names):
        count = len(classes.names)
        cause = f"{row.where} has class {row.label:g}, but {classes.source} lists only {count}."
        raise InputError(f"{cause}\nCount the classes from 0, and list them all.")
    x, y, w, h = values
    return [int(row.label), x - w / 2, y - h / 2, w, h, 0]


def is_dataset_yaml(source: object) -> bool:
    return Path(str(source)).suffix.lower() in (".yaml", ".yml")


def split_sources(file: Path, role: str) -> list[Path]:
    """Return the split's folders or list files. The file's `download` script is never run."""
    content, keys = _read_dataset(file), SPLITS.get(role, ("train",))
    sources = next(filter(None, map(content.get, keys)), None)
    if not sources:
        raise InputError(f"{file} has no `{keys[0]}` images.\nAdd them, or give a folder.")
    root = Path(str(content.get("path") or "").replace("\\", "/")).expanduser()
    roots = file.parent / root, root, file.parent
    paths = []
    for source in sources if isinstance(sources, list) else [sources]:
        name = str(source).replace("\\", "/")
        # Roboflow writes ../train even though `train` is beside data.yaml, so try both paths.
        places = [root / part for root in roots for part in (name, name.removeprefix("../"))]
        if not (existing := list(filter(Path.exists, places))):
            cause = f"{file} names {source}, and {places[0]} does not exist."
            raise InputError(f"{cause}\nSet its `path` to the data set's folder.")
        paths.append(existing[0])
    return paths


def dataset_classes(file: Path) -> Classes | None:
    return Classes.read(file) if _read_dataset(file).get("names") else None


def nearby_classes(image: Path, label_file: Path) -> Classes | None:
    """Return the classes of a data.yaml above the image, or of a list beside the label files."""
    # For valid/images/7.jpg, data.yaml is in the third parent folder. Search the fourth too.
    files = (folder / name for folder in image.absolute().parents[:4] for name in YAML_NAMES)
    matching = (file for file in files if file.is_file() and _includes_image(file, image.resolve()))
    lists = (folder / name for folder in label_file.parents[:2] for name in CLASS_LISTS)
    stated = next(map(dataset_classes, matching), None)
    return stated or next(map(Classes.read, filter(Path.is_file, lists)), None)


def _includes_image(file: Path, image: Path) -> bool:
    for role in ("calibration", *SPLITS):
        with contextlib.suppress(InputError):  # A data set need not have every split.
            if any(image.is_relative_to(part.resolve()) for part in split_sources(file, role)):
                return True
    return False


def _read_dataset(file: Path) -> dict[str, Any]:
    if not isinstance(content := read_yaml(file), dict):
        raise InputError(f"{file} is no data set.\nIt needs the keys train, val and names.")
    return content
