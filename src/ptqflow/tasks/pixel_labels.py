"""Masks, target images and depth maps: find such labels, and align outputs with them."""

import logging
from collections.abc import Collection
from pathlib import Path

import cv2
import numpy as np

from ptqflow.data.entries import Entry
from ptqflow.data.facts import DataFacts
from ptqflow.data.files.folders import MASK_FOLDERS
from ptqflow.data.images.files import read_image
from ptqflow.data.images.transform import Geometry
from ptqflow.data.labels import paired
from ptqflow.data.labels.array_label import WHOLE, Window
from ptqflow.data.labels.paired import VOID, Content
from ptqflow.data.loader import Loader
from ptqflow.data.samples import Arrays
from ptqflow.graph.signature import Port
from ptqflow.tasks.task import wrong_outputs
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

# The usual names of the folders that hold each kind of label.
LABEL_FOLDERS: dict[Content, Collection[str]] = {
    "mask": MASK_FOLDERS,
    "picture": "targets target gt hr clean sharp".split(),
    "depth": "depth depths targets gt".split(),
}
# Check only a sample of the label files, since each check decodes the file and its image.
MAX_CHECKED = 64


def find_pixel_labels(
    entries: list[Entry], labels: Path | None, loader: Loader, is_scored: bool
) -> Content | None:
    """Tell what kind of per-pixel labels are in `labels`, or else in a folder beside the images."""
    output = loader.model_config.outputs[0]
    is_vector = output.shape and sum(size != 1 for size in output.shape[1:]) < 2
    if entries[0].kind != "images" or is_vector:
        return None
    if labels is not None:
        return _content_of(entries, labels) if labels.is_dir() else None
    if not loader.looks_for_labels:
        return None
    folders = (paired.parallel_folder(entries, names) for names in LABEL_FOLDERS.values())
    if (folder := next(filter(None, folders), None)) is None:
        return None
    try:
        content = _content_of(entries, folder) or "picture"
        _check_files(entries, folder, content, output)
    except InputError as error:
        # This folder was only guessed, so its errors are fatal only if its labels would be scored.
        if is_scored:
            cure = "For no labels, set data.evaluation_labels to none."
            raise InputError(f"{error} {cure}") from error
        log.warning("%s gives no labels: %s", folder, str(error).partition("\n")[0])
        return None
    return content


def _content_of(entries: list[Entry], folder: Path) -> Content | None:
    if (file := next(filter(None, paired.find_files(entries[:8], folder)), None)) is None:
        return None
    values, parts = paired.read_values(file), {part.lower() for part in folder.parts[-2:]}
    if values.ndim == 2 and values.dtype.kind == "f":
        return "depth"
    named = [content for content, names in LABEL_FOLDERS.items() if parts.intersection(names)]
    if len(named) == 1:
        return named[0]
    return "mask" if values.ndim == 2 else "picture"


def _check_files(entries: list[Entry], folder: Path, content: Content, output: Port) -> None:
    sizes = (output.shape or ())[1:]
    has_class_scores = content == "mask" and len(sizes) == 3 and output.dtype.startswith("float")
    # The class axis is the first or the last one, and is taken to be the shorter of the two.
    class_counts = [size for size in sizes[::2] if isinstance(size, int)]
    step = len(entries) // MAX_CHECKED + 1
    for entry in paired.with_paired_files(entries, folder, content)[::step]:
        height, width = read_image(entry.path).shape[:2]
        unresized = Geometry(height, width, 0, 0, height, width, (height, width))
        values = np.asarray(entry.transformed_label(unresized))
        highest = values[values != VOID].max(initial=0)
        if has_class_scores and class_counts and highest >= max(min(class_counts), 2):
            cause = f"{entry.label.path} holds class {highest}, which the model lacks"
            raise InputError(f"{cause}.\nCheck data.label_offset.")


def pixel_map(outputs: Arrays, facts: DataFacts) -> np.ndarray:
    """Return a sample's first per-pixel output, as channels x height x width."""
    for array in outputs.values():
        if array.ndim in (3, 4) or (array.ndim == 2 and min(array.shape) > 1):
            return channels_first(array[0] if array.ndim == 4 else array, facts)
    raise wrong_outputs(facts.task, "a value for each pixel", outputs)


def channels_first(array: np.ndarray, facts: DataFacts) -> np.ndarray:
    """Return the array as channels x height x width."""
    if array.ndim == 2:
        return array[None]
    # The channels are the shorter of the first and last axes. If both are longer than RGBA's 4,
    # that guess is unsafe, so assume the layout of the model's input.
    is_last = array.shape[2] < array.shape[0]
    if facts.recipe and min(array.shape[0], array.shape[2]) > 4:
        is_last = facts.recipe.layout == "nhwc"
    return np.moveaxis(array, 2, 0) if is_last else array


def on_label(plane: np.ndarray, size: tuple[int, ...], window: Window = WHOLE) -> np.ndarray:
    """Resize one output channel to a label's size, cutting off any letterbox padding."""
    start, stop = np.array(window[:2]), np.array(window[2:])
    whole = np.maximum(np.rint(size / (stop - start)), size).astype(int)
    top, left = np.minimum(np.rint(start * whole), whole - size).astype(int)
    interpolation = cv2.INTER_LINEAR if plane.dtype.kind == "f" else cv2.INTER_NEAREST_EXACT
    scaled = cv2.resize(plane.astype(np.float32), whole[::-1].tolist(), interpolation=interpolation)
    return scaled[top : top + size[0], left : left + size[1]]
