"""List and hash the input files that the settings name: the model, data, labels and functions."""

import functools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.data.entries import Entry
from ptqflow.data.facts import DataFacts
from ptqflow.data.files.folders import list_files
from ptqflow.data.labels.boxes import Boxes
from ptqflow.data.labels.paired import PairedFile
from ptqflow.graph.feeding import fed_ports
from ptqflow.graph.files import hash_model, locate_model, model_files
from ptqflow.tasks.datasets.splits import NO_LABELS, DataOptions, choose_entries
from ptqflow.utils.files import hash_json
from ptqflow.utils.parallel import ordered_map
from ptqflow.workflow.config import Config, ModelOptions, PreprocessOptions
from ptqflow.workflow.results.watch import HASHED, hash_once


class Hashed(NamedTuple):
    hashes: dict[str, str]
    # The files that were read. Each is watched for changes during the run.
    files: list[Path]


def function_names(config: Config, sections: Iterable[str]) -> list[str]:
    named = {
        "preprocess": [config.preprocess.function],
        "task": [config.task.postprocess, config.task.metric],
    }
    return [name for section in sections for name in named.get(section, []) if name]


def data_sources(data: DataOptions) -> list[Path]:
    return _paths([data.calibration, data.evaluation, data.tuning])


def label_sources(data: DataOptions) -> list[Path]:
    labels = data.calibration_labels, data.evaluation_labels, data.tuning_labels
    return _paths([data.classes, *(name for name in labels if name != NO_LABELS)])


def list_inputs(
    model: ModelOptions, data: DataOptions, preprocess: PreprocessOptions
) -> tuple[dict[str, list[Entry]], DataFacts, dict[str, Path]]:
    """Return each split's entries, the facts about the data, and the model's config files.

    Warnings are silenced here, because the preprocess stage gives them.
    """
    original = model.load()
    loader = preprocess.loader(fed_ports(original), data, model=original)
    logger = logging.getLogger("ptqflow")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return *choose_entries(data, loader), loader.model_config.files
    finally:
        logger.setLevel(level)


@functools.cache
def hash_float_model(path: Path) -> Hashed:
    HASHED.add([path])
    HASHED.add(files := model_files(path))
    return Hashed({"model": hash_model(path)}, files)


def hash_inputs(model: ModelOptions, data: DataOptions, preprocess: PreprocessOptions) -> Hashed:
    """Only the samples within the data.max_* limits are read, so a huge data set stays cheap."""
    float_model = hash_float_model(locate_model(model.path))
    files = [*float_model.files, *filter(Path.is_file, data_sources(data))]
    for source in label_sources(data):
        files += list_files(source) if source.is_dir() else [source]
    HASHED.add(files)
    listed, facts, config_files = list_inputs(model, data, preprocess)
    hashes = float_model.hashes | {"classes": hash_json(facts.classes)}
    if config_files:
        hashes["model_files"] = hash_json(
            {name: hash_once(file) for name, file in config_files.items()}
        )
        files += config_files.values()
    for role, entries in listed.items():
        paired = (entry.label.path for entry in entries if isinstance(entry.label, PairedFile))
        data_files = list(dict.fromkeys([*(entry.path for entry in entries), *paired]))
        contents = list(ordered_map(_hash_if_readable, data_files))
        hashes[role] = hash_json(
            [contents, [(entry.name, entry.row, _label_as_json(entry.label)) for entry in entries]]
        )
        files += data_files
    return Hashed(hashes, files)


# The points of a sweep run in one process, and share this cache.
hash_inputs_once = functools.cache(hash_inputs)


def _label_as_json(label: Any) -> Any:
    if isinstance(label, PairedFile):
        return label.path.name, label.content, label.offset
    return (label.rows, label.relative, label.size) if isinstance(label, Boxes) else label


def _paths(names: Iterable[str | None]) -> list[Path]:
    return [Path(name).expanduser() for name in names if name]


def _hash_if_readable(path: Path) -> str | None:
    """None for an unreadable file. The preprocess stage reports all such files together."""
    try:
        return hash_once(path)
    except OSError:
        return None
