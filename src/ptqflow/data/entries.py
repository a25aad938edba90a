"""An entry: a sample that has been listed but not yet read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptqflow.data.files import folders
from ptqflow.data.images.transform import Geometry
from ptqflow.utils.errors import InputError

SUFFIXES_BY_KIND = {
    "images": folders.IMAGE_SUFFIXES,
    "arrays": folders.ARRAY_SUFFIXES,
    "raw dumps": folders.DUMP_SUFFIXES,
    "sounds": folders.SOUND_SUFFIXES,
    "texts": folders.TEXT_SUFFIXES,
}


class LabelOnImage(ABC):
    """A label such as boxes or a mask, which is resized, cropped and padded with its image."""

    @abstractmethod
    def transformed(self, geometry: Geometry, name: str) -> Any:
        """Return the label in the coordinates of the model's input. `name` is the image's."""


@dataclass(frozen=True)
class Entry:
    """One sample. If a file holds several, `row` selects one, and None means the whole file."""

    path: Path
    # The path relative to the data folder. Only this is stored, so no local path leaks.
    name: str
    row: int | None = None
    label: Any = None
    # The line or folder that the label came from, for messages.
    origin: str = ""
    # The strings or token ids of a text that has already been read.
    content: Any = field(default=None, compare=False)
    # "texts" or "arrays" if the file is a table, whose suffix does not show its kind.
    table_of: str = ""

    def transformed_label(self, geometry: Geometry | None) -> Any:
        if not isinstance(self.label, LabelOnImage):
            return self.label
        if geometry is None:
            raise InputError(
                f"{self.name} has boxes or a mask, which only a recipe can resize with the image.\n"
                "Give images and a recipe."
            )
        return self.label.transformed(geometry, self.name)

    @property
    def kind(self) -> str:
        if self.content is not None:
            return "texts"
        suffix = self.path.suffix.lower()
        kinds = (kind for kind, suffixes in SUFFIXES_BY_KIND.items() if suffix in suffixes)
        return self.table_of or next(kinds, "other files")


def has_same_aspect(size: tuple[int, int], other: tuple[int, int]) -> bool:
    """Say whether one height and width is the other scaled, and rounded to whole pixels."""
    down, across = size[0] / other[0], size[1] / other[1]
    return abs(down - across) <= max(down, 1) * (1 / other[0] + 1 / other[1])
