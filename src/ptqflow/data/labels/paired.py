"""Read labels that are one file for each image: masks, target images and depth maps."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from ptqflow.data.arrays.files import open_arrays
from ptqflow.data.entries import Entry, LabelOnImage, check_aspect, with_labels
from ptqflow.data.files.folders import IMAGE_SUFFIXES, list_files
from ptqflow.data.files.limits import MAX_PIXELS, refusing
from ptqflow.data.images.files import read_image
from ptqflow.data.images.transform import Geometry
from ptqflow.data.labels.array_label import ArrayLabel
from ptqflow.data.labels.nearby import PROBED_SAMPLES, FileIndex, require_all
from ptqflow.utils.errors import InputError

# A "picture" is the target of an image-to-image model, such as the sharp image in super-resolution.
Content = Literal["mask", "picture", "depth"]

# Masks mark pixels of no known class with this value, as Pascal VOC does.
VOID = 255
NAME_ENDINGS = ("", "_mask", "_segmentation", "_label", "_gt", "_depth")


@dataclass(frozen=True)
class PairedFile(LabelOnImage):
    path: Path
    content: Content
    # This is added to every class index in a mask, except VOID.
    offset: int = 0

    def transformed(self, geometry: Geometry, name: str) -> ArrayLabel:
        """Crop the label as the recipe crops its image, but keep the label's resolution."""
        pixels = self.read()
        height, width = pixels.shape[:2]
        check_aspect(name, geometry, f"{self.path} is", height, width)
        # `start` and `stop` bound the visible part of the image, in pixels of the model's input.
        scaled = np.array([geometry.scaled_height, geometry.scaled_width])
        corner, canvas = np.array([geometry.top, geometry.left]), np.array(geometry.canvas)
        start, stop = np.maximum(corner, 0), np.minimum(corner + scaled, canvas)
        edges = (np.array([start, stop]) - corner) * (height, width) / scaled
        (top, left), (bottom, right) = np.rint(edges).astype(int)
        window = (*(start / canvas).tolist(), *(stop / canvas).tolist())
        return ArrayLabel.of(pixels[top:bottom, left:right], window)

    def read(self) -> np.ndarray:
        if self.content == "picture" and self.path.suffix.lower() != ".npy":
            return read_image(self.path)
        values = read_values(self.path)
        if self.content != "picture" and values.ndim != 2:
            cause = f"{self.path} is in colour, and holds no {self.content} values."
            raise InputError(f"{cause}\nSave it in grey, or with a palette.")
        if self.content == "mask" and (values != np.rint(values)).any():
            raise InputError(f"{self.path} holds fractions.\nSave each pixel's class index.")
        if self.offset:
            return np.where(values == VOID, VOID, values.astype(np.int32) + self.offset)
        return values


def read_values(path: Path) -> np.ndarray:
    """Read a mask or depth map. A palette image gives its indices, and grey RGB becomes 2-D."""
    if path.suffix.lower() == ".npy":
        return np.squeeze(np.asarray(open_arrays(path)))
    errors = OSError, ValueError, Image.DecompressionBombError
    with refusing(f"{path} cannot be read", "Save it as a PNG.", *errors), Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
        values = np.asarray(ImageOps.exif_transpose(file))
    has_alpha = values.ndim == 3 and values.shape[2] in (2, 4)
    if has_alpha and np.ptp(values[..., -1]) and not np.ptp(values[..., :-1], (0, 1)).any():
        values = values[..., -1]  # The colour is constant, so the transparency is the mask.
    if values.ndim == 3 and (values.shape[2] == 2 or (values[..., :3] == values[..., :1]).all()):
        values = values[..., 0]
    return values.astype(np.uint8) if values.dtype == bool else values


def parallel_folder(entries: list[Entry], names: Collection[str]) -> Path | None:
    """Find a label folder with one of the lower-case `names`, such as masks/val for images/val."""
    root = Path(os.path.commonpath([entry.path.absolute().parent for entry in entries]))
    probed = entries[:PROBED_SAMPLES]
    # Roboflow keeps 7_mask.png beside 7.jpg.
    beside = (entry.path.with_name(f"{entry.path.stem}_mask.png") for entry in probed)
    if "masks" in names and any(map(Path.is_file, beside)):
        return root
    for level in (root, *root.parents[:2]):
        for sibling in sorted(level.parent.iterdir()) if os.access(level.parent, os.R_OK) else ():
            folder = sibling / root.relative_to(level)
            is_named = sibling.name.lower() in names and sibling != level
            if is_named and folder.is_dir() and any(find_files(probed, folder)):
                return folder
    return None


def find_files(entries: list[Entry], folder: Path) -> list[Path | None]:
    """Return the file in `folder` that is named after each image, with any extension."""
    files = [p for p in list_files(folder) if p.suffix.lower() in (*IMAGE_SUFFIXES, ".npy")]
    if entries[0].path.resolve().is_relative_to(folder.resolve()):
        # The images are in this folder too, and must not become their own labels.
        files = [path for path in files if path.stem.endswith("_mask")] or files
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
    files = require_all(entries, find_files(entries, folder), f"{folder} has no file")
    return with_labels(entries, [PairedFile(file, content, offset) for file in files])
