"""Everything that a stage's result depends on, apart from the stages before it."""

import dataclasses
import functools
import importlib.metadata
import logging
from pathlib import Path
from typing import Any

import cv2

from ptqflow.base.console import console
from ptqflow.base.files import hash_file, hash_json
from ptqflow.base.functions import hash_sources
from ptqflow.base.parallel import ordered_map
from ptqflow.base.project import PACKAGE
from ptqflow.data.splits import DataOptions, choose_entries
from ptqflow.graph.files import hash_model, load_model, locate_model
from ptqflow.graph.signature import inputs_of
from ptqflow.runtime.session import runtime_version
from ptqflow.workflow.config import Config, ModelOptions, PreprocessOptions

LIBRARIES = ("ptqflow", "numpy", "scipy", "onnx", "onnx-ir", "pycocotools")


def versions() -> dict[str, str]:
    """OpenCV and ONNX Runtime each come under several package names, so they are asked directly."""
    found = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return found | {"onnxruntime": runtime_version(), "opencv": cv2.__version__}


def stage_identity(config: Config, sections: list[str], script: Path) -> dict[str, Any]:
    values = dataclasses.asdict(config)
    identity = {section: values[section] for section in sections}
    functions = {"preprocess": [config.preprocess.function], "task": list(values["task"].values())}
    references = [name for section in sections for name in functions.get(section, []) if name]
    identity["functions"] = hash_json(list(map(hash_sources, references)))
    if "data" in sections:
        identity["inputs"] = _input_hashes(config.model, config.data, config.preprocess)
    return identity | {
        "code": hash_json([_library_hash(), hash_file(script)]),
        "versions": versions(),
    }


@functools.cache
def _library_hash() -> str:
    """The same for a wheel, which also holds the pipeline's files, as for a checkout."""
    files = (path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".html"))
    names = sorted(path.relative_to(PACKAGE).as_posix() for path in files)
    return hash_json([hash_file(PACKAGE / n) for n in names if not n.startswith("pipeline/")])


@functools.cache
def _input_hashes(
    model: ModelOptions, data: DataOptions, preprocess: PreprocessOptions
) -> dict[str, str]:
    """Only the files that the limits choose are read, so a huge data set costs a listing."""
    path = locate_model(model.path)
    loader = preprocess.loader(inputs_of(load_model(path)), data)
    # The preprocess stage does the same, and says what there is to say.
    with console(logging.ERROR):
        listed, facts = choose_entries(data, loader)
    hashes = {"model": hash_model(path), "classes": hash_json(facts.classes)}
    for role, entries in listed.items():
        files = list(dict.fromkeys(entry.path for entry in entries))
        contents = list(ordered_map(_hash_if_readable, files))
        hashes[role] = hash_json(
            [contents, [(entry.name, entry.row, entry.label) for entry in entries]]
        )
    return hashes


def _hash_if_readable(path: Path) -> str | None:
    """The preprocess stage reports unreadable files, all together."""
    try:
        return hash_file(path)
    except OSError:
        return None
