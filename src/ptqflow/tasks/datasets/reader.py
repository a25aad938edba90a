"""Read any data source that the library accepts: paths, arrays, texts, iterables and readers."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.data.entries import Entry
from ptqflow.data.facts import DataFacts
from ptqflow.data.feeding import feeds
from ptqflow.data.listing import entries_of, list_entries
from ptqflow.data.loader import Loader
from ptqflow.data.model_config.auto import auto_recipe, is_auto
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import NON_IMAGE_FIELDS, RecipeSource, load_recipe
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph.feeding import fed_ports
from ptqflow.graph.files import ModelSource, load_model
from ptqflow.tasks.datasets.splits import DataOptions, gather_facts, reads_model_config, with_labels
from ptqflow.tasks.labelling import LabelContext
from ptqflow.tasks.registry import DEFAULT, pipeline_task, stated_task, task_name, task_type
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

Loaded = tuple[Samples, DataFacts]


@dataclass(frozen=True)
class ReadOptions:
    # The recipe is a `RecipeSource` or None. `load_recipe` checks its type.
    recipe: Any = None
    normalized: bool = True
    skip_broken: bool = False

    def loader(self, model: ir.Model, source: ModelSource | None) -> Loader:
        """Make the loader for a model. Its config files are looked for beside `source`."""
        config, recipe, ports = ModelConfig(source, model), self.recipe, fed_ports(model)
        loader = Loader(ports, None, self.normalized, self.skip_broken, model_config=config)
        loader.recipe_origin = "argument"
        if is_auto(recipe):
            return loader.with_auto(auto_recipe(config, {}))
        # If the recipe says nothing about images, the model's config files supply those settings.
        if isinstance(recipe, Mapping) and recipe.keys() <= set(NON_IMAGE_FIELDS):
            return loader.with_auto(auto_recipe(config, recipe))
        loader.recipe = None if recipe is None else load_recipe(recipe)
        return loader


class CalibrationReader:
    """Reads a data source once, checks it against the model's inputs, and feeds it.

    `source` is a folder, list file or glob of images, videos, recordings, texts, arrays or raw
    dumps; an array or a dict of them; an iterable of texts, arrays, tuples, dicts or (input, label)
    pairs; or another reader.

    Images need a `recipe`: "auto" for the one that the model's files describe, a name, a YAML
    file or a dict of fields. With `normalized=False`, arrays and dumps are raw pixels and go
    through the recipe too.

    ONNX Runtime's `quantize_static` takes this as its `calibration_data_reader`.
    """

    def __init__(
        self,
        model: ModelSource,
        source: Any,
        recipe: RecipeSource | None = None,
        *,
        normalized: bool = True,
        skip_broken: bool = False,
    ) -> None:
        loader = ReadOptions(recipe, normalized, skip_broken).loader(load_model(model), model)
        self._ports, self._recipe = loader.accepted, loader.recipe
        self._samples, self._facts = read_samples(source, loader, "calibration")
        self._range = range(len(self._samples))
        self.rewind()

    def get_next(self) -> Arrays | None:
        """Return the next run's inputs by name, or None at the end."""
        index = next(self._remaining, None)
        return None if index is None else self._samples[index].feed

    def rewind(self) -> None:
        self._remaining = iter(self._range)

    def set_range(self, start_index: int, end_index: int) -> None:
        """Feed only these runs, as ONNX Runtime's strided calibration asks."""
        self._range = range(len(self))[start_index:end_index]
        self.rewind()

    def __len__(self) -> int:
        """The number of runs."""
        return len(self._samples)

    def __iter__(self) -> Iterator[Arrays]:
        return (batch.feed for batch in self._samples)


def read_samples(source: Any, loader: Loader, role: str) -> Loaded:
    """Read any data source. A reader's samples are reused if they suit this loader."""
    if isinstance(source, Samples):
        return source, DataFacts()
    if isinstance(source, CalibrationReader):
        samples, limit = source._samples, loader.limit
        # If the recipes differ, samples that the reader made from images are reused with a warning.
        # Ready-made arrays are read again, so that they are checked against the new recipe.
        same = loader.recipe in (None, source._recipe)
        if source._ports == loader.accepted and (same or samples.scaling):
            if not same:
                log.warning("The recipe is not applied: the reader has applied its own.")
            return samples if limit is None else samples.at_most(limit), source._facts
        source = iter(source)
    return read_source(source, loader, role)


def read_source(source: Any, loader: Loader, role: str = "calibration") -> Loaded:
    if isinstance(source, str | os.PathLike):
        entries = list_entries(source, texts=loader.takes_text, role=role)
        return _from_entries(entries, loader, role)
    if isinstance(source, Mapping) or hasattr(source, "__array__"):
        samples = loader.store_items([source], True, role)
    else:
        items = _items(source)
        head = list(itertools.islice(items, 1))
        items = itertools.chain(head, items)
        if head and loader.takes_text and _is_text(head[0]):
            return _from_entries(list(map(_text, itertools.count(), items)), loader, role)
        if head and isinstance(head[0], str | os.PathLike):
            entries = entries_of([Path(item) for item in items], loader.takes_text)
            return _from_entries(entries, loader, role)
        samples = loader.store_items(items, False, role)
    if not len(samples):
        cure = "A generator or reader can be read only once: make a new one, or rewind it."
        raise InputError(f"The data source gave no samples.\n{cure}")
    recipe = loader.transform.recipe if samples.scaling else None
    facts = DataFacts(None, recipe, pipeline_task(loader) or stated_task(loader.recipe))
    return samples, facts.with_pooling(loader.model_config)


def _from_entries(entries: list[Entry], loader: Loader, role: str) -> Loaded:
    task = task_type(name := task_name(entries, None, loader, role == "evaluation"))
    optional = () if role == "evaluation" else (role,)
    context = LabelContext(loader, optional_roles=optional, class_roles=(role,))
    context.reads_model_config = reads_model_config(entries, loader)
    # For calibration data, read labels only if the task is classification (`DEFAULT`). Those labels
    # are cheap to read, and calibration data needs labels only when it is used for tuning.
    if role != "calibration" or name == DEFAULT:
        entries = with_labels(task, entries, None, context)
    elif name == "detection":
        entries = [Entry(entry.path, entry.name) for entry in entries]
    if entries[0].kind == "videos" and role == "calibration":
        loader.limit = loader.limit or DataOptions.max_calibration
    splits = {role: loader.expand(entries, task.reads_running_text)}
    splits, classes = task.resolve_labels(splits, context)
    facts = gather_facts(splits, loader, name, classes)
    return loader.store_entries(splits[role], role=role), facts


def _is_text(item: Any) -> bool:
    """Return True for a text or a (text, label) pair, and False for a file's path."""
    if not isinstance(item, str):
        return isinstance(item, tuple | list) and bool(item) and isinstance(item[0], str)
    # Path.is_file would raise on a text that is too long for a file name.
    return not (item.lower().endswith((".npy", ".npz")) or os.path.isfile(item))  # noqa: PTH113


def _text(number: int, item: Any) -> Entry:
    pair: Any = (item, None) if isinstance(item, str) else item
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise InputError(f"Sample {number} is not a text.\nGive texts, or (text, label) pairs.")
    name, label = f"Text {number}", feeds.spread_labels(pair[1], 1)[0]
    return Entry(Path(name), name, label=label, content=(pair[0],))


def _items(source: Any) -> Iterator[Any]:
    if hasattr(source, "get_next"):
        results = (source.get_next() for _ in itertools.count())
        return itertools.takewhile(lambda feed: feed is not None, results)
    is_indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, Iterable) or is_indexable:
        return (item for item in source)
    what = "None" if source is None else f"A {type(source).__name__}"
    if hasattr(source, "collect_data"):
        what += " is a calibrator: it measures data, and holds none. It"
    elif callable(source):
        what += ", uncalled,"
    cure = "A data source gives example inputs: a folder of images, an .npy file, or arrays."
    raise InputError(f"{what} is no data source.\n{cure}")
