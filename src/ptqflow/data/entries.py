"""An entry: a sample that has been listed but not yet read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptqflow.data.files import folders
from ptqflow.data.images.transform import Geometry
from ptqflow.utils.errors import InputError

KINDS = {
    "images": folders.IMAGE_SUFFIXES,
    "arrays": folders.ARRAY_SUFFIXES,
    "raw dumps": folders.DUMP_SUFFIXES,
    "sounds": folders.SOUND_SUFFIXES,
    "texts": folders.TEXT_SUFFIXES,
}


class LabelOnImage(ABC):
    """It must follow its picture through the recipe's resizing."""

    @abstractmethod
    def placed(self, at: Geometry, name: str) -> Any: ...


@dataclass(frozen=True)
class Entry:
    """One sample, or one file of them until `row` picks one out."""

    path: Path
    # The path from the source's own folder, which is what gets stored.
    name: str
    row: int | None = None
    label: Any = None
    # The line or folder that the label came from, for messages.
    origin: str = ""
    # Of a text that has been read: its parts, or its tokens.
    content: Any = field(default=None, compare=False)
    # Where the extension does not tell: a table may hold texts or arrays.
    table_of: str = ""

    def transformed_label(self, at: Geometry | None) -> Any:
        if not isinstance(self.label, LabelOnImage):
            return self.label
        if at is None:
            raise InputError(
                f"{self.name} has boxes or a mask, which only a recipe can place.\n"
                "Give pictures and a recipe."
            )
        return self.label.placed(at, self.name)

    @property
    def kind(self) -> str:
        if self.content is not None:
            return "texts"
        if self.table_of:
            return self.table_of
        suffix = self.path.suffix.lower()
        return next((kind for kind, suffixes in KINDS.items() if suffix in suffixes), "other files")
