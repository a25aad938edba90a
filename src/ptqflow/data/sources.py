"""Tell the kinds of data source apart, and read any of them."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ptqflow.base.errors import InputError
from ptqflow.data.classes import Classes
from ptqflow.data.coco import read_coco
from ptqflow.data.entries import Entry, entries_of, list_entries
from ptqflow.data.labels import (
    infer_classes,
    warn_of_numbered_folders,
    with_class_indices,
    with_label_text,
)
from ptqflow.data.loader import Loader
from ptqflow.data.samples import Samples
from ptqflow.data.yolo import read_yolo

log = logging.getLogger(__name__)

NO_LABELS = "none"


def read_source(source: Any, loader: Loader, role: str = "calibration") -> Samples:
    """Read a source once, to its end, into a temporary file."""
    if isinstance(source, str | os.PathLike):
        return _from_files(list_entries(source), loader, role)
    if isinstance(source, Mapping) or hasattr(source, "__array__"):
        samples = loader.store_items([source], stacked=True)
    else:
        items = _items(source)
        head = list(itertools.islice(items, 1))
        items = itertools.chain(head, items)
        if head and isinstance(head[0], str | os.PathLike):
            return _from_files(entries_of([Path(item) for item in items]), loader, role)
        samples = loader.store_items(items, stacked=False)
    if not len(samples):
        raise InputError(
            "The data source gave no samples.\n"
            "A generator or reader can be read only once: make a new one, or rewind it."
        )
    return samples


def list_labelled(
    source: str, labels: str | None, loader: Loader, classes: Classes | None
) -> tuple[list[Entry], Classes | None]:
    """A path's samples, with boxes or with labels as they are written, and the boxes' classes."""
    entries = list_entries(source, any_files=loader.function is not None)
    if labels == NO_LABELS:
        return [Entry(entry.path, entry.name, entry.row) for entry in loader.expand(entries)], None
    path = None if labels is None else Path(labels).expanduser()
    if loader.recipe and loader.recipe.decoder != "none":
        boxes, classes = _read_boxes(entries, path, classes)
        entries = [Entry(e.path, e.name, label=b) for e, b in zip(entries, boxes, strict=True)]
        return loader.expand(entries), classes
    if path and (path.is_dir() or path.suffix.lower() == ".json"):
        raise InputError(
            f"{path} looks like boxes, but the recipe has no decoder.\n"
            "Set its decoder to yolox, yolov5 or yolov8, or give a CSV of class labels."
        )
    return loader.expand(with_label_text(entries, path)), None


def _read_boxes(
    entries: list[Entry], labels: Path | None, classes: Classes | None
) -> tuple[list[Any], Classes | None]:
    if labels is None or labels.is_dir():
        return read_yolo(entries, labels, classes) or [None] * len(entries), classes
    if labels.suffix.lower() != ".json":
        raise InputError(
            f"{labels} cannot hold boxes.\nGive a COCO .json file, or a folder of YOLO .txt files."
        )
    return read_coco(entries, labels, classes)


def _from_files(entries: list[Entry], loader: Loader, role: str) -> Samples:
    """Labels are taken where they are plain indices or sorted class folders, for tuning."""
    entries = loader.expand(with_label_text(entries, None))
    if role != "calibration":
        warn_of_numbered_folders(entries)
    try:
        entries = with_class_indices(entries, infer_classes(entries), 0)
    except InputError as error:
        if role != "calibration":
            raise
        entries = without_labels(entries, error)
    return loader.store_entries(entries)


def without_labels(entries: list[Entry], cause: InputError) -> list[Entry]:
    """Calibration needs no labels, so unclear ones do not stop it."""
    log.info("The calibration data goes unlabelled. %s", str(cause).partition("\n")[0])
    return [Entry(entry.path, entry.name, entry.row) for entry in entries]


def _items(source: Any) -> Iterator[Any]:
    if hasattr(source, "get_next"):
        return itertools.takewhile(
            lambda feed: feed is not None, (source.get_next() for _ in itertools.count())
        )
    if isinstance(source, Iterable) or (
        hasattr(source, "__getitem__") and hasattr(source, "__len__")
    ):
        return (item for item in source)
    what = "None" if source is None else f"A {type(source).__name__}"
    if hasattr(source, "collect_data"):
        what += " is a calibrator: it measures data, and holds none. It"
    elif callable(source):
        what += ", uncalled,"
    raise InputError(
        f"{what} is no data source.\nA data source gives example inputs for the model: a folder of "
        "pictures, an .npy or .npz file, or a list or generator of arrays."
    )
