"""Read any data source that the library accepts: paths, arrays, texts, iterables and readers."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ptqflow.data.entries import Entry
from ptqflow.data.facts import DataFacts
from ptqflow.data.feeding import feeds
from ptqflow.data.listing import entries_of, list_entries
from ptqflow.data.loader import Loader
from ptqflow.data.samples import Samples
from ptqflow.tasks.datasets.splits import gather_facts, reads_model_config, with_labels
from ptqflow.tasks.label_context import LabelContext
from ptqflow.tasks.registry import DEFAULT, TASKS, stated_task, task_name
from ptqflow.utils.errors import InputError


def read_source(
    source: Any, loader: Loader, role: str = "calibration"
) -> tuple[Samples, DataFacts]:
    """Read a source once, to its end, into a temporary file."""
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
        raise InputError(
            "The data source gave no samples.\n"
            "A generator or reader can be read only once: make a new one, or rewind it."
        )
    recipe = loader.transform.recipe if samples.scaling else None
    facts = DataFacts(None, recipe, stated_task(loader.recipe))
    return samples, facts.with_pooling(loader.model_config)


def _from_entries(entries: list[Entry], loader: Loader, role: str) -> tuple[Samples, DataFacts]:
    task = TASKS[name := task_name(entries, None, loader, role == "evaluation")]
    optional = () if role == "evaluation" else (role,)
    reads_config = reads_model_config(entries, loader)
    context = LabelContext(
        loader, optional_roles=optional, class_roles=(role,), reads_model_config=reads_config
    )
    # Calibration needs labels only for tuning, so it reads class labels alone: those are cheap.
    if role != "calibration" or name == DEFAULT:
        entries = with_labels(task, entries, None, context)
    elif name == "detection":
        entries = [Entry(entry.path, entry.name) for entry in entries]
    splits = {role: loader.expand(entries, task.reads_running_text)}
    splits, classes = task.resolve_labels(splits, context)
    facts = gather_facts(splits, loader, name, classes)
    return loader.store_entries(splits[role], role=role), facts


def _is_text(item: Any) -> bool:
    """Tell a text, or a (text, label) pair, from a file's path."""
    if not isinstance(item, str):
        return isinstance(item, tuple | list) and bool(item) and isinstance(item[0], str)
    # Path.is_file fails on a text that is too long for a name.
    return not (item.lower().endswith((".npy", ".npz")) or os.path.isfile(item))  # noqa: PTH113


def _text(number: int, item: Any) -> Entry:
    pair: Any = (item, None) if isinstance(item, str) else item
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise InputError(f"Sample {number} is not a text.\nGive texts, or (text, label) pairs.")
    name, label = f"Text {number}", feeds.spread_labels(pair[1], 1)[0]
    return Entry(Path(name), name, label=label, content=(pair[0],))


def _items(source: Any) -> Iterator[Any]:
    if hasattr(source, "get_next"):
        return itertools.takewhile(
            lambda feed: feed is not None, (source.get_next() for _ in itertools.count())
        )
    is_indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, Iterable) or is_indexable:
        return (item for item in source)
    what = "None" if source is None else f"A {type(source).__name__}"
    if hasattr(source, "collect_data"):
        what += " is a calibrator: it measures data, and holds none. It"
    elif callable(source):
        what += ", uncalled,"
    raise InputError(
        f"{what} is no data source.\nA data source gives example inputs for the model: a folder of "
        "images, an .npy or .npz file, or a list or generator of arrays."
    )
