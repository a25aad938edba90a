"""An image's detection labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptqflow.data.entries import LabelOnImage, check_aspect
from ptqflow.data.images.transform import Geometry
from ptqflow.utils.errors import InputError, brief


@dataclass(frozen=True)
class Boxes(LabelOnImage):
    # Each row is a class, left, top, width, height and COCO's crowd flag.
    rows: list[list[float]]
    # True if the coordinates are fractions of the image, and False if they are pixels.
    relative: bool
    # The height and width that the labels state. The image may have been scaled since.
    size: tuple[int, int] | None = None

    def is_for_another_size(self, geometry: Geometry) -> bool:
        return bool(self.rows) and self.size not in (None, (geometry.height, geometry.width))

    def transformed(self, geometry: Geometry, name: str) -> list[list[float]]:
        height, width = (1, 1) if self.relative else self.size or (geometry.height, geometry.width)
        if self.is_for_another_size(geometry):
            check_aspect(name, geometry, "its boxes are for", height, width)
        across, down = geometry.scaled_width / width, geometry.scaled_height / height
        left, top = geometry.left, geometry.top
        return [
            [label, x * across + left, y * down + top, w * across, h * down, crowd]
            for label, x, y, w, h, crowd in self.rows
        ]


@dataclass(frozen=True)
class NamedBoxes:
    """Boxes whose classes are still names, because their format gives the classes no order."""

    names: list[str]
    # Left, top, width and height in pixels, and the crowd flag.
    rows: list[list[float]]
    where: str
    size: tuple[int, int] | None = None

    def add(self, name: str, corners: Sequence[Any], where: str, is_ignored: bool = False) -> None:
        try:
            left, top, right, bottom = (float(str(value).replace(",", ".")) for value in corners)
            if not (math.isfinite(left + top + right + bottom) and left <= right and top <= bottom):
                raise ValueError
        except ValueError:
            cause = f"{where}: {brief(str(list(corners)), 60)} is no box."
            raise InputError(f"{cause}\nGive xmin, ymin, xmax and ymax, in pixels.") from None
        self.names.append(name)
        self.rows.append([left, top, right - left, bottom - top, int(is_ignored)])

    def numbered(self, indices: Mapping[str, int]) -> Boxes:
        rows = [[indices[name], *row] for name, row in zip(self.names, self.rows, strict=True)]
        return Boxes(rows, False, self.size)


def refuse_normalized(boxes: list[list[float]], path: Path) -> None:
    """Refuse boxes from 0 to 1. Converters often leave YOLO's fractions where pixels belong."""
    if 0 < max(map(max, boxes), default=0) <= 1:
        raise InputError(f"The boxes of {path} are fractions of the image.\nWrite them in pixels.")
