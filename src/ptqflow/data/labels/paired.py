"""Labels that are a file for each picture: masks, target pictures and depth maps."""

import dataclasses
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from ptqflow.data.arrays.files import open_arrays
from ptqflow.data.entries import Entry, LabelOnImage
from ptqflow.data.files.folders import IMAGE_SUFFIXES, list_files
from ptqflow.data.files.limits import MAX_PIXELS
from ptqflow.data.images.files import read_image
from ptqflow.data.images.transform import Geometry
from ptqflow.data.labels.array_label import ArrayLabel
from ptqflow.data.labels.file_tables import FileIndex
from ptqflow.utils.errors import InputError, brief, listing

Content = Literal["mask", "picture", "depth"]

# The pixels of a mask that no class is known for.
VOID = 255
NAME_ENDINGS = ("", "_mask", "_segmentation", "_label", "_gt", "_depth")


@dataclass(frozen=True)
class PairedFile(LabelOnImage):
    path: Path
    content: Content
    # Added to a mask's classes.
    offset: int = 0

    def placed(self, at: Geometry, name: str) -> ArrayLabel:
        """At its own resolution, without what a crop cuts off."""
        pixels = self.read()
        sides, scaled = np.array(pixels.shape[:2]), np.array([at.scaled_height, at.scaled_width])
        # Each side of a scaled picture is rounded to a whole pixel.
        rounding = max(sides[0] / at.height, 1) * (1 / at.height + 1 / at.width)
        if abs(sides[0] / at.height - sides[1] / at.width) > rounding:
            raise InputError(
                f"{name} is {at.width}x{at.height} when upright, but {self.path} is "
                f"{sides[1]}x{sides[0]}.\nGive both in the same proportions."
            )
        corner, canvas = np.array([at.top, at.left]), np.array(at.canvas)
        start, stop = np.maximum(corner, 0), np.minimum(corner + scaled, canvas)
        first, last = (
            np.rint((edge - corner) * sides / scaled).astype(int) for edge in (start, stop)
        )
        window = (*(start / canvas).tolist(), *(stop / canvas).tolist())
        return ArrayLabel.of(pixels[first[0] : last[0], first[1] : last[1]], window)

    def read(self) -> np.ndarray:
        if self.content == "picture" and self.path.suffix.lower() != ".npy":
            return read_image(self.path)
        values = read_values(self.path)
        if self.content != "picture" and values.ndim != 2:
            raise InputError(
                f"{self.path} is in colour, and holds no {self.content} values.\n"
                "Save it with one value for each pixel: in grey, or with a palette."
            )
        if self.content == "mask" and (values != np.rint(values)).any():
            raise InputError(f"{self.path} holds fractions.\nSave each pixel's class index.")
        if self.offset:
            return np.where(values == VOID, VOID, values.astype(np.int32) + self.offset)
        return values


def read_values(path: Path) -> np.ndarray:
    """A palette's indices, and not its colours. Three equal channels are one."""
    if path.suffix.lower() == ".npy":
        return np.squeeze(np.asarray(open_arrays(path)))
    try:
        with Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError(f"it has over {MAX_PIXELS:,} pixels")
            values = np.asarray(ImageOps.exif_transpose(file))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be read: {brief(error, 120)}.\nReplace it with a whole PNG."
        ) from error
    if (
        values.ndim == 3
        and values.shape[2] in (2, 4)
        and np.ptp(values[..., -1])
        and not np.ptp(values[..., :-1], (0, 1)).any()
    ):
        values = values[..., -1]  # One colour, cut out by its transparency.
    if values.ndim == 3 and (values.shape[2] == 2 or (values[..., :3] == values[..., :1]).all()):
        values = values[..., 0]
    return values.astype(np.uint8) if values.dtype == bool else values


def parallel_folder(entries: list[Entry], names: Collection[str]) -> Path | None:
    """For images/val: masks/val, or masks beside it. `names` are in lower case."""
    root = Path(os.path.commonpath([entry.path.absolute().parent for entry in entries]))
    # Roboflow keeps 7_mask.png beside 7.jpg.
    beside = (entry.path.with_name(f"{entry.path.stem}_mask.png") for entry in entries[:8])
    if "masks" in names and any(map(Path.is_file, beside)):
        return root
    for own in (root, *root.parents[:2]):
        for other in sorted(own.parent.iterdir()) if os.access(own.parent, os.R_OK) else ():
            place = other / root.relative_to(own)
            is_named = other.name.lower() in names and other != own
            if is_named and place.is_dir() and any(find_files(entries[:8], place)):
                return place
    return None


def find_files(entries: list[Entry], folder: Path) -> list[Path | None]:
    """By each picture's name, with any extension."""
    files = [p for p in list_files(folder) if p.suffix.lower() in (*IMAGE_SUFFIXES, ".npy")]
    if masks := [path for path in files if path.stem.endswith("_mask")]:
        # The pictures themselves may lie among them.
        files = masks if entries[0].path.resolve().is_relative_to(folder.resolve()) else files
    index = FileIndex([(path.relative_to(folder).as_posix(), path) for path in files])

    def find(entry: Entry) -> Path | None:
        stem = entry.name.removesuffix(entry.path.suffix)
        return next(filter(None, (index.find(stem + e, str(folder)) for e in NAME_ENDINGS)), None)

    return list(map(find, entries))


def with_paired_files(
    entries: list[Entry], folder: Path, content: Content, offset: int = 0
) -> list[Entry]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.\nGive the folder of the {content} files.")
    files = find_files(entries, folder)
    if missing := [entry.name for entry, file in zip(entries, files, strict=True) if not file]:
        raise InputError(
            f"{folder} has no file for {len(missing)} of {len(entries)} pictures: "
            f"{listing(missing, 3)}.\nName each after its picture, or give a list of the pictures "
            "that have one."
        )
    return [
        dataclasses.replace(entry, label=PairedFile(file, content, offset))
        for entry, file in zip(entries, files, strict=True)
        if file
    ]
