"""Hash the input files that the settings name, and detect files that change during a run."""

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
from ptqflow.folders.open import is_folder
from ptqflow.folders.source import float_files
from ptqflow.graph.files import hash_model, locate_model, model_files
from ptqflow.tasks.datasets.splits import NO_LABELS, DataOptions, choose_entries
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import PathLike, hash_file, hash_json
from ptqflow.utils.parallel import ordered_map
from ptqflow.workflow.config import Config, ModelOptions, PreprocessOptions


class Watch:
    """Detects files that change after they are added, even if the edit is then undone."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._stamps.setdefault(path, _stamp(path))

    def check(self, among: Iterable[Path] | None = None) -> None:
        """Raise if a file has changed since it was added. `among` limits the files checked."""
        paths = dict.fromkeys(self._stamps if among is None else among)
        if changed := [path for path in paths if _stamp(path) != self._stamps[path]]:
            raise changed_midway(changed)


# Every file that this process has hashed. Hashes are cached, so later edits must be detected.
HASHED = Watch()


@functools.cache
def hash_once(path: Path) -> str:
    HASHED.add([path])
    return hash_file(path)


def changed_midway(what: Iterable[object]) -> InputError:
    cause = f"{listing(what, 4)} changed during the run, so this result was not kept."
    return InputError(f"{cause}\nRun it all again. The stages that had finished are kept.")


def _stamp(path: Path) -> tuple[int, ...] | None:
    """A file's size and times. ctime is included, since a copy can preserve mtime."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Hashed(NamedTuple):
    hashes: dict[str, str]
    files: list[Path]  # The files that were read. Each is watched for changes during the run.


def function_names(config: Config, sections: Iterable[str]) -> list[str]:
    named = {
        "preprocess": [config.preprocess.function],
        "task": [config.task.postprocess, config.task.metric],
    }
    return [name for section in sections for name in named.get(section, []) if name]


def data_sources(data: DataOptions) -> list[Path]:
    names = data.calibration, data.evaluation, data.tuning
    return [Path(name).expanduser() for name in names if name]


def label_sources(data: DataOptions) -> list[Path]:
    labels = data.calibration_labels, data.evaluation_labels, data.tuning_labels
    names = data.classes, *(name for name in labels if name != NO_LABELS)
    return [Path(name).expanduser() for name in names if name]


def list_inputs(config: Config) -> tuple[dict[str, list[Entry]], DataFacts, dict[str, Path]]:
    """Return each split's entries, the facts about the data, and the model's config files."""
    model = config.model.open()
    loader = model.adapt(config.preprocess.loader(model.entry, config.data))
    logger = logging.getLogger("ptqflow")
    level = logger.level
    logger.setLevel(logging.ERROR)  # The preprocess stage logs the same warnings later.
    try:
        return *choose_entries(config.data, loader), loader.model_config.files
    finally:
        logger.setLevel(level)


def hash_float_model(source: PathLike) -> Hashed:
    if not is_folder(source):
        return _hash_model_file(locate_model(source))
    files = float_files(source)
    return Hashed({"model": hash_json([(file.name, hash_once(file)) for file in files])}, files)


@functools.cache
def _hash_model_file(path: Path) -> Hashed:
    HASHED.add([path])
    HASHED.add(files := model_files(path))
    return Hashed({"model": hash_model(path)}, files)


def hash_inputs(model: ModelOptions, data: DataOptions, preprocess: PreprocessOptions) -> Hashed:
    """Hash the model, labels and data. Samples beyond the data.max_* limits are not read."""
    float_model = hash_float_model(model.path)
    files = [*float_model.files, *filter(Path.is_file, data_sources(data))]
    for source in label_sources(data):
        files += list_files(source) if source.is_dir() else [source]
    HASHED.add(files)
    listed, facts, config_files = list_inputs(Config(model, data, preprocess=preprocess))
    hashes = float_model.hashes | {"classes": hash_json(facts.classes)}
    if config_files:
        hashes["model_files"] = hash_json({n: hash_once(file) for n, file in config_files.items()})
        files += config_files.values()
    for role, entries in listed.items():
        paired = (entry.label.path for entry in entries if isinstance(entry.label, PairedFile))
        data_files = list(dict.fromkeys([*(entry.path for entry in entries), *paired]))
        contents = list(ordered_map(_hash_if_readable, data_files))
        labels = [(entry.name, entry.row, _label_as_json(entry.label)) for entry in entries]
        hashes[role] = hash_json([contents, labels])
        files += data_files
    return Hashed(hashes, files)


# Cached so that a sweep does not list and hash the same data for each combination of settings.
hash_inputs_once = functools.cache(hash_inputs)


def _label_as_json(label: Any) -> Any:
    if isinstance(label, PairedFile):
        return label.path.name, label.content, label.offset
    return (label.rows, label.relative, label.size) if isinstance(label, Boxes) else label


def _hash_if_readable(path: Path) -> str | None:
    """The file's hash, or None if it is unreadable. The preprocess stage reports such files."""
    try:
        return hash_once(path)
    except OSError:
        return None
