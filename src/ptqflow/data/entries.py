"""An entry: a sample that has been listed but not yet read."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ptqflow.data.files import folders
from ptqflow.data.images.transform import Geometry
from ptqflow.utils.errors import InputError

SUFFIXES_BY_KIND = {
    "images": folders.IMAGE_SUFFIXES,
    "videos": folders.VIDEO_SUFFIXES,
    "arrays": folders.ARRAY_SUFFIXES,
    "raw dumps": folders.DUMP_SUFFIXES,
    "sounds": folders.SOUND_SUFFIXES,
    "texts": folders.TEXT_SUFFIXES,
}


class LabelOnImage(ABC):
    """A label such as boxes or a mask, which is resized, cropped and padded with its image."""

    @abstractmethod
    def transformed(self, geometry: Geometry, name: str) -> Any:
        """Return the label in the model input's coordinates. `name` names the image in errors."""


@dataclass(frozen=True)
class Entry:
    """One sample. If a file holds several, `row` selects one, and None means the whole file."""

    path: Path
    # The path relative to the data folder. Results store this name, and never the absolute `path`.
    name: str
    row: int | None = None
    label: Any = None
    # The line or folder that the label came from, for messages.
    origin: str = ""
    # The strings or token ids of a text that has already been read.
    content: Any = field(default=None, compare=False)
    # What a table file holds: "texts" or "arrays". A suffix such as .csv does not tell.
    table_of: str = ""

    def transformed_label(self, geometry: Geometry | None) -> Any:
        if not isinstance(self.label, LabelOnImage):
            return self.label
        if geometry is None:
            cause = f"{self.name} has boxes or a mask, which only a recipe can resize."
            raise InputError(f"{cause}\nGive images and a recipe.")
        return self.label.transformed(geometry, self.name)

    @property
    def kind(self) -> str:
        if self.content is not None:
            return "texts"
        suffix = self.path.suffix.lower()
        kinds = (kind for kind, suffixes in SUFFIXES_BY_KIND.items() if suffix in suffixes)
        return self.table_of or next(kinds, "other files")


def with_labels(entries: list[Entry], labels: Iterable[Any]) -> list[Entry]:
    return [replace(entry, label=label) for entry, label in zip(entries, labels, strict=True)]


def check_aspect(name: str, geometry: Geometry, label: str, height: int, width: int) -> None:
    """Refuse a label whose aspect ratio differs from its image's by more than pixel rounding."""
    down, across = height / geometry.height, width / geometry.width
    if abs(down - across) > max(down, 1) * (1 / geometry.height + 1 / geometry.width):
        cause = f"{name} is {geometry.width}x{geometry.height} when upright, but {label}"
        raise InputError(f"{cause} {width}x{height}.\nGive the images as they were labelled.")
