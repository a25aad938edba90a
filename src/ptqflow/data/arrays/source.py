"""Make samples from arrays and headerless dumps, which hold model inputs or raw pixels."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptqflow.data.arrays.files import open_arrays, read_dump
from ptqflow.data.arrays.number_tables import read_numbers
from ptqflow.data.arrays.scale_checks import ValueRange, check_raw, check_ready
from ptqflow.data.checks import report_broken
from ptqflow.data.entries import Entry
from ptqflow.data.feeding import batching, feeds
from ptqflow.data.files.folders import ARRAY_SUFFIXES
from ptqflow.data.images.bit_depth import on_byte_scale
from ptqflow.data.recipe import Recipe
from ptqflow.data.samples import Arrays, Batch, Frame, Samples
from ptqflow.data.source import ReadContext, Source
from ptqflow.graph.signature import describe
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)


class LabelInFile(NamedTuple):
    """A placeholder for a large label, such as a mask, which is read later with its sample."""

    rows: int


class ArraySource(Source):
    def __init__(self, context: ReadContext) -> None:
        super().__init__(context)
        self.scaling = None if context.normalized else context.transform.scaling
        # Consecutive entries are mostly rows of the same file, so the cache avoids reopening it.
        self._open = functools.lru_cache(2)(self._open_file)
        self._value_range = ValueRange()

    def expand(self, entries: list[Entry], as_running_text: bool) -> list[Entry]:
        if entries[0].kind != "arrays":
            if not self.context.normalized:
                self._dump_layout()  # Refuse an unknown layout once, and not for every file.
            return entries
        expanded, broken = [], []
        for entry in entries:
            try:
                arrays, labels = self._open(entry.path)
                stacked = len(entries) == 1 or entry.path.suffix.lower() not in ARRAY_SUFFIXES
                rows = self._rows(arrays, str(entry.path), stacked)
            except InputError as error:
                broken.append(error)
                continue
            spread = feeds.spread_labels(labels, len(rows))
            for number, row in enumerate(rows):
                label = spread[number] if isinstance(spread, list) else LabelInFile(len(rows))
                label = label if entry.label is None else entry.label
                expanded.append(dataclasses.replace(entry, row=row, label=label))
        report_broken(broken, len(entries), self.context.skip_broken)
        if not expanded:
            raise InputError(f"{entries[0].path} holds no samples.\nSave at least one in it.")
        return expanded

    def load(self, entry: Entry) -> Batch:
        name = entry.name if entry.row is None else f"{entry.name}[{entry.row}]"
        label = entry.transformed_label(None)
        if entry.kind != "arrays":
            return self._sample(self._read_dump(entry.path), None, name, label)
        arrays, labels = self._open(entry.path)
        if isinstance(label, LabelInFile):
            label = feeds.spread_labels(labels, label.rows)[entry.row or 0]
        return self._sample(arrays, entry.row, name, label)

    def load_items(self, items: Iterable[Any], stacked: bool) -> Iterator[Batch]:
        """Load Python objects. For a model with states, an item's rows are one sequence in time."""
        for number, item in enumerate(items):
            name = "The data" if stacked else f"Sample {number}"
            arrays, labels = feeds.unpack(item, self.context.accepted, name)
            rows = self._rows(arrays, name, stacked)
            spread = feeds.spread_labels(labels, len(rows))
            for position, row in enumerate(rows):
                row_name = name if len(rows) == 1 else f"{name}[{row}]"
                batch = self._sample(arrays, row, row_name, spread[position])
                starts = self.context.streams and not row and len(rows) > 1
                yield dataclasses.replace(batch, frame=Frame(0, 0, {})) if starts else batch

    def conclude(self, samples: Samples) -> None:
        """Check that the values fit the setting `normalized`."""
        context, remark = self.context, None
        if context.recipe is None or not len(samples):
            return
        if not context.normalized:
            remark = check_raw(self._value_range, context.transform.recipe)
        elif context.recipe.is_for_images:
            feed = list(samples[0].feed.values())
            remark = check_ready(self._value_range, feed, context.recipe, context.recipe_origin)
        if remark and remark not in context.logged:
            context.logged.add(remark)
            log.log(*remark)

    def _open_file(self, path: Path) -> tuple[Arrays, Any]:
        context = self.context
        if path.suffix.lower() not in ARRAY_SUFFIXES:
            return read_numbers(path, context.ports)
        content, needed = open_arrays(path), sum(not port.role for port in context.ports)
        # numpy.savez calls unnamed arrays arr_0, arr_1, so those go to the inputs in order.
        if isinstance(content, Mapping) and all(key.startswith("arr_") for key in content):
            content = tuple(content.values())
        elif isinstance(content, Mapping) and len(content) == needed == 1:
            content = next(iter(content.values()))
        return feeds.unpack(content, context.accepted, str(path))

    def _read_dump(self, path: Path) -> Arrays:
        context, port = self.context, self.context.ports[0]
        shape = (1, *port.shape[1:]) if port.shape else ("?",)
        dtypes = [port.dtype]
        if not context.normalized:
            recipe, is_planar = context.transform.recipe, self._dump_layout() == "nchw"
            dtypes = ["uint8", "float32", "uint16"] if recipe.bit_depth else ["uint8", "float32"]
            if size := recipe.size:
                shape = (1, recipe.channels, *size) if is_planar else (1, *size, recipe.channels)
        fixed = tuple(length for length in shape if isinstance(length, int))
        if len(context.ports) > 1 or fixed != shape:
            cause = f"{path} has no header, so it fits only one input of a fixed size"
            raise InputError(f"{cause}, not {listing(context.ports)}.\nUse .npy, .npz or .txt.")
        return {port.name: read_dump(path, port, fixed, dtypes)}

    def _dump_layout(self) -> str:
        recipe = self.context.transform.recipe
        if recipe.dump_layout == "auto" and recipe.channels > 1:
            cure = "Set the recipe's dump_layout: nchw for colour planes, nhwc for whole pixels."
            raise InputError(f"Nothing in a dump of raw pixels shows its layout.\n{cure}")
        return recipe.layout if recipe.dump_layout == "auto" else recipe.dump_layout

    def _rows(self, arrays: Arrays, name: str, stacked: bool) -> list[int | None]:
        context = self.context
        if context.normalized:
            ports = context.ports_of(arrays)
            count = batching.count_rows(arrays, ports, name, stacked or context.streams)
        else:
            pixels, recipe = arrays[context.transform.port.name], context.transform.recipe
            is_stack = pixels.ndim == 4 or (pixels.ndim == 3 and not _channel_axes(pixels, recipe))
            count = len(pixels) if is_stack else None
        return [None] if count is None else list(range(count))

    def _sample(self, arrays: Arrays, row: int | None, name: str, label: Any) -> Batch:
        context = self.context
        if context.normalized:
            batch = context.checked(arrays, row, name, label)
            if context.recipe and len(context.ports) == 1:
                self._value_range.add(batch.feed[context.ports[0].name])
            return batch
        key, recipe = context.transform.port.name, context.transform.recipe
        image = _take_image(arrays[key], row, recipe, name)
        scaled = on_byte_scale(image, recipe.bit_depth, name) if recipe.bit_depth else image
        dtype = np.uint8 if scaled.dtype == np.uint8 else np.float32  # OpenCV can resize these.
        pixels, _ = context.transform.fit(np.ascontiguousarray(scaled, dtype))
        self._value_range.add(image)
        return Batch({key: pixels}, [name], [label])


def _take_image(array: np.ndarray, row: int | None, recipe: Recipe, name: str) -> np.ndarray:
    """Return one image as height x width x channels, with its values unchanged."""
    pixels = np.asarray(array[row or 0] if row is not None or array.ndim == 4 else array)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or not (axes := _channel_axes(pixels, recipe)):
        cause = f"{name} is {describe(array.shape, array.dtype)}, which is no image"
        raise InputError(f"{cause} of {recipe.channels} channels.\nCheck the recipe's color.")
    return np.moveaxis(pixels, axes[0], -1)


def _channel_axes(pixels: np.ndarray, recipe: Recipe) -> list[int]:
    """List the axes that could hold the channels, starting with the one in the recipe's layout."""
    axes = (0, 2) if recipe.layout == "nchw" else (2, 0)
    return [axis for axis in axes if pixels.shape[axis] == recipe.channels]
