"""A picture's detection labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ptqflow.data.entries import LabelOnImage
from ptqflow.data.images.transform import Geometry
from ptqflow.utils.errors import InputError, brief


@dataclass(frozen=True)
class Boxes(LabelOnImage):
    """Rows of class, left, top, width, height and crowd flag. Unless `relative`, in pixels."""

    rows: list[list[float]]
    relative: bool
    # The height and width that the labels state. The picture may have been scaled since.
    size: tuple[int, int] | None = None

    def is_for_another_size(self, at: Geometry) -> bool:
        return bool(self.rows) and self.size not in (None, (at.height, at.width))

    def placed(self, at: Geometry, name: str) -> list[list[float]]:
        """The rows in the pixels of the model's input."""
        height, width = (1, 1) if self.relative else self.size or (at.height, at.width)
        # Each side of a scaled picture is rounded to a whole pixel.
        rounding = max(at.height / height, 1) * (1 / height + 1 / width)
        if self.is_for_another_size(at) and abs(at.height / height - at.width / width) > rounding:
            raise InputError(
                f"{name} is {at.width}x{at.height} when upright, but its boxes are for "
                f"{width}x{height}.\nGive the pictures as they were labelled."
            )
        across, down = at.scaled_width / width, at.scaled_height / height
        return [
            [label, x * across + at.left, y * down + at.top, w * across, h * down, crowd]
            for label, x, y, w, h, crowd in self.rows
        ]


@dataclass(frozen=True)
class NamedBoxes:
    """From a format that names each box's class, and does not say in what order the classes are."""

    names: list[str]
    # Left, top, width and height in pixels, and the crowd flag.
    rows: list[list[float]]
    where: str
    size: tuple[int, int] | None = None

    def add(self, name: str, box: list[float], is_ignored: bool = False) -> None:
        self.names.append(name)
        self.rows.append([*box, int(is_ignored)])

    def numbered(self, indices: Mapping[str, int]) -> Boxes:
        rows = [[indices[name], *row] for name, row in zip(self.names, self.rows, strict=True)]
        return Boxes(rows, False, self.size)


def from_corners(corners: Sequence[Any], where: str) -> list[float]:
    """Left, top, width and height."""
    try:
        left, top, right, bottom = (float(str(value).replace(",", ".")) for value in corners)
        if not (math.isfinite(left + top + right + bottom) and left <= right and top <= bottom):
            raise ValueError
    except ValueError:
        raise InputError(
            f"{where}: {brief(str(list(corners)), 60)} is no box.\n"
            "Give xmin, ymin, xmax and ymax, in pixels."
        ) from None
    return [left, top, right - left, bottom - top]
