"""A picture's detection labels."""

from dataclasses import dataclass

from ptqflow.base.errors import InputError
from ptqflow.data.entries import LabelOnPicture
from ptqflow.data.pictures.transform import Geometry


@dataclass(frozen=True)
class Boxes(LabelOnPicture):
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
