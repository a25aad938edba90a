"""A stage's identity: the settings, input files, code and versions that its result depends on.

A stage's cache key is the hash of its identity and those of the stages before it.
"""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import cv2

from ptqflow.backends.settings import check_folded_preprocessing
from ptqflow.backends.targets import TARGETS
from ptqflow.evaluation.runtimes import installed_version
from ptqflow.export.context import check_context
from ptqflow.export.output import check_folder_export
from ptqflow.folders.open import is_folder
from ptqflow.runtime.session import runtime_version
from ptqflow.utils.files import hash_json
from ptqflow.utils.project import PACKAGE
from ptqflow.workflow.config import Config, flatten
from ptqflow.workflow.results.inputs import (
    changed_midway,
    function_names,
    hash_inputs,
    hash_inputs_once,
    hash_once,
)
from ptqflow.workflow.results.sources import loaded_sources, reachable_sources

# The packages whose versions can change a result.
LIBRARIES = "ptqflow numpy scipy onnx onnx-ir pycocotools pillow tokenizers soundfile".split()
# How messages name the parts of an identity that are not settings.
TITLES = {
    "code": "a stage script or the library",
    "functions": "your functions",
    "times": "the time table",
    "runtime": "the target's runtime",
    "interpreter": "the target's interpreter",
    "inputs.model": "the float model",
    "inputs.model_files": "the files that describe the model",
    "inputs.classes": "the classes",
    "inputs.calibration": "the calibration data",
    "inputs.evaluation": "the evaluation data",
    "inputs.tuning": "the tuning data",
}


class Identity(NamedTuple):
    content: dict[str, Any]  # The settings and hashes, as stored in stage.json.
    hashed_files: list[Path]


@functools.cache
def versions() -> dict[str, str]:
    """Library versions. ONNX Runtime and OpenCV are asked directly, as their package names vary."""
    installed = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return installed | {"onnxruntime": runtime_version(), "opencv": cv2.__version__}


def stage_identity(config: Config, sections: list[str], script: Path) -> Identity:
    """The identity of the stage that `script` runs, which reads these `sections` of the config."""
    values = dataclasses.asdict(config)
    content = {section: values[section] for section in sections}
    if "preprocess" in sections:
        recipe = dataclasses.asdict(config.preprocess.recipe)
        content["preprocess"] = {"recipe": recipe, "function": config.preprocess.function}
    functions = list(map(loaded_sources, function_names(config, sections)))
    content["functions"] = hash_json(list(map(_hashes, functions)))
    files = [file for sources in functions for file in sources]
    if "data" in sections:
        content["inputs"], inputs = hash_inputs_once(config.model, config.data, config.preprocess)
        files += inputs
    if "quantize" in sections and (table := config.quantize.profile_path):
        config.quantize.check_profile()
        content["times"] = hash_once(table)
        files.append(table)
    target = TARGETS[config.target]
    if "evaluate" in sections and (runtime := installed_version(target, config.evaluate)):
        content["runtime"] = runtime
    if "evaluate" in sections and (interpreter := target.backend.interpreter):
        target.backend.check_installed()
        content["interpreter"] = importlib.metadata.version(interpreter)
    # Check these now, so that the last stage does not fail after all the work is done.
    if "export" in sections and config.export.context_binary:
        check_context(target, config.evaluate)
    if "export" in sections and config.export.fold_preprocessing:
        check_folded_preprocessing(target)
    if "export" in sections and is_folder(config.model.path):
        check_folder_export(config.export)
    code = [*_library_files(), *_script_files(script)]
    content |= {"code": hash_json(_hashes(code)), "versions": versions()}
    return Identity(content, [*files, *code])


def check_for_new_files(config: Config, content: dict[str, Any]) -> None:
    """Raise if data files were added during the run. `HASHED` detects only edits and deletions."""
    if "inputs" in content:
        hashes = hash_inputs(config.model, config.data, config.preprocess).hashes
        if changed := changes(content, content | {"inputs": hashes}):
            raise changed_midway(changed)


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Name what differs between the contents of two identities."""
    old, new = flatten(before), flatten(after)
    keys = (key for key in old | new if hash_json(old.get(key)) != hash_json(new.get(key)))
    return [TITLES.get(key, key.replace("preprocess.recipe.", "preprocess.")) for key in keys]


def _hashes(files: Iterable[Path]) -> list[tuple[str, str]]:
    """The files' names and hashes. Folders are left out, so moving a project changes no key."""
    return sorted((file.name, hash_once(file)) for file in files)


@functools.cache
def _script_files(script: Path) -> list[Path]:
    return reachable_sources([script], [script.parent])


@functools.cache
def _library_files() -> list[Path]:
    """ptqflow's source files, without `pipeline/`, which is in PACKAGE only in a wheel."""
    files = (path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".html"))
    return [path for path in files if not path.is_relative_to(PACKAGE / "pipeline")]
