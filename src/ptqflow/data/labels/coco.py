"""Read boxes from a COCO JSON file."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ptqflow.data.files.limits import refusing
from ptqflow.data.files.text import whole_number
from ptqflow.data.labels.boxes import Boxes, refuse_normalized
from ptqflow.data.labels.classes import Classes
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# The ids from 0 to 90 that none of COCO's 80 classes has. DETR scores these ids, but YOLO does not.
COCO_GAPS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_ID_COUNT = 91
COCO_IDS = [number for number in range(COCO_ID_COUNT) if number not in COCO_GAPS]
# Each image's name and boxes.
Images = list[tuple[str, Boxes]]
GIVE_CLASSES = "Set data.classes to a file of all the model's classes, one a line, in its order."


def read_coco(
    content: Any, path: Path, classes: Classes | None, has_class_count: Callable[[int], bool]
) -> tuple[Images, Classes]:
    """Return the boxes, and the classes that their indices refer to."""
    cure = "It needs images, categories, and annotations with a bbox each."
    errors = KeyError, TypeError, ValueError, AttributeError
    with refusing(f"{path} is no COCO detection file", cure, *errors):
        if _has_parent_category(content) and not has_class_count(len(content["categories"])):
            content = content | {"categories": content["categories"][1:]}
        labels, classes = _parse(content, path, classes)
    _check_box_form([boxes for _, boxes in labels], path)
    return labels, classes


def _has_parent_category(content: Any) -> bool:
    """Detect the unused first category that Roboflow adds, which is seldom a class of the model."""
    if len(content["categories"]) < 2:
        return False
    first, *others = content["categories"]
    is_used = any(_id(item["category_id"]) == _id(first["id"]) for item in content["annotations"])
    parents = {other.get("supercategory") for other in others}
    return not is_used and "name" in first and parents == {first["name"]}


def _parse(content: Any, path: Path, classes: Classes | None) -> tuple[Images, Classes]:
    categories, images = (_by_id(content, key, path) for key in ("categories", "images"))
    names = {key: str(category.get("name", key)) for key, category in categories.items()}
    if classes:
        used = dict.fromkeys(_id(item["category_id"]) for item in content["annotations"])
        by_name = classes.indices({names[key]: str(path) for key in used}, names.values())
        indices = {key: by_name[names[key]] for key in used}
    else:
        indices = _ranks(list(categories), path)
        classes = Classes((names[key] for key in indices), f"the categories of {path}")
    boxes = {}
    for key, image in images.items():
        height, width = (whole_number(str(image.get(side))) for side in ("height", "width"))
        boxes[key] = Boxes([], False, (height, width) if height and width else None)
    for item in content["annotations"]:
        x, y, w, h = map(float, item["bbox"])
        if not math.isfinite(x + y + w + h):
            raise ValueError(f"the box {item['bbox']}")
        row = [indices[_id(item["category_id"])], x, y, w, h, int(item.get("iscrowd", 0))]
        boxes[_id(item["image_id"])].rows.append(row)
    return [(str(image["file_name"]), boxes[key]) for key, image in images.items()], classes


def _id(value: object) -> int | str:
    """Some tools write ids as text, so "7" and 7 must be the same id."""
    number = value if isinstance(value, int) else whole_number(str(value))
    return str(value) if number is None else number


def _by_id(content: Any, key: str, path: Path) -> dict[int | str, Any]:
    counts = Counter(_id(item["id"]) for item in content[key])
    if repeated := [name for name, count in counts.items() if count > 1]:
        cause = f"{path} gives one id to several {key}: {listing(repeated, 3)}."
        raise InputError(f"{cause}\nIf files were merged, number their entries anew.")
    return {_id(item["id"]): item for item in content[key]}


def _ranks(ids: list[int | str], path: Path) -> dict[int | str, int]:
    """Number the categories from 0 in the order of their ids, as training code usually does."""
    numbers = sorted(key for key in ids if isinstance(key, int))
    if len(numbers) < len(ids):
        raise InputError(f"The category ids of {path} are texts and have no order.\n{GIVE_CLASSES}")
    if numbers and numbers[-1] > len(numbers) and numbers != COCO_IDS:
        gaps = f"The category ids of {path} have gaps ({listing(numbers, 4)})"
        risk = f"and are taken as the classes 0 to {len(numbers) - 1}, which may not be the model's"
        log.warning("%s, %s. %s", gaps, risk, GIVE_CLASSES)
    return {key: rank for rank, key in enumerate(numbers)}


def _check_box_form(labels: list[Boxes], path: Path) -> None:
    """Refuse boxes that a converter left as YOLO's fractions or as VOC's two corners."""
    refuse_normalized([row[1:5] for boxes in labels for row in boxes.rows], path)
    # If a bbox holds right and bottom in place of width and height, it tends to overflow the image.
    sized = [(*row[1:5], *boxes.size) for boxes in labels if boxes.size for row in boxes.rows]
    fit_as_corners = all(x < w <= width and y < h <= height for x, y, w, h, height, width in sized)
    overflow = any(x + w > width + 1 or y + h > height + 1 for x, y, w, h, height, width in sized)
    if fit_as_corners and overflow:
        cause = f"The boxes of {path} fit their images only as two corners."
        raise InputError(f"{cause}\nWrite each bbox as left, top, width and height.")
