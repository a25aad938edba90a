"""Everything that a stage's result depends on, apart from the stages before it."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2

from ptqflow.backends.settings import check_folded_preprocessing
from ptqflow.backends.targets import TARGETS
from ptqflow.evaluation.runtimes import installed_version
from ptqflow.export.context import check_context
from ptqflow.runtime.session import runtime_version
from ptqflow.utils.files import hash_json
from ptqflow.utils.functions import loaded_sources
from ptqflow.utils.imports import reachable_sources
from ptqflow.utils.project import PACKAGE
from ptqflow.utils.watch import changed_midway, hash_once
from ptqflow.workflow.config import Config, flatten
from ptqflow.workflow.results.inputs import function_names, hash_inputs, hash_inputs_once

LIBRARIES = (
    "ptqflow",
    "numpy",
    "scipy",
    "onnx",
    "onnx-ir",
    "pycocotools",
    "pillow",
    "tokenizers",
    "soundfile",
)
# What the parts of an identity that are no settings are called in messages.
TITLES = {
    "code": "a stage script or the library",
    "functions": "your functions",
    "times": "the time table",
    "runtime": "the target's runtime",
    "inputs.model": "the float model",
    "inputs.model_files": "the files that describe the model",
    "inputs.classes": "the classes",
    "inputs.calibration": "the calibration data",
    "inputs.evaluation": "the evaluation data",
    "inputs.tuning": "the tuning data",
}


@dataclass(frozen=True)
class Identity:
    config: Config
    # Settings and hashes, as they are stored.
    content: dict[str, Any]
    hashed_files: list[Path]

    def check_listing(self) -> None:
        """Watching the hashed files does not find those that have appeared."""
        if "inputs" in self.content:
            now = hash_inputs(self.config.model, self.config.data, self.config.preprocess).hashes
            if changed := changes(self.content, self.content | {"inputs": now}):
                raise changed_midway(changed)


@functools.cache
def versions() -> dict[str, str]:
    """OpenCV and ONNX Runtime each come under several package names, so they are asked directly."""
    found = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return found | {"onnxruntime": runtime_version(), "opencv": cv2.__version__}


def stage_identity(config: Config, sections: list[str], script: Path) -> Identity:
    values = dataclasses.asdict(config)
    content = {section: values[section] for section in sections}
    if "preprocess" in sections:
        content["preprocess"] = config.preprocess.content()
    functions = list(map(loaded_sources, function_names(config, sections)))
    content["functions"] = hash_json(list(map(_hashes, functions)))
    files = [file for sources in functions for file in sources]
    if "data" in sections:
        content["inputs"], read = hash_inputs_once(config.model, config.data, config.preprocess)
        files += read
    if "quantize" in sections and (table := config.quantize.profile_path):
        config.quantize.check_profile()
        content["times"] = hash_once(table)
        files.append(table)
    if "evaluate" in sections and (
        found := installed_version(TARGETS[config.target], config.evaluate)
    ):
        content["runtime"] = found
    if "export" in sections:
        # Early, since the export comes last.
        if config.export.context_binary:
            check_context(TARGETS[config.target], config.evaluate)
        if config.export.fold_preprocessing:
            check_folded_preprocessing(TARGETS[config.target])
    code = [*_library_files(), *_script_files(script)]
    content |= {"code": hash_json(_hashes(code)), "versions": versions()}
    return Identity(config, content, [*files, *code])


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """What tells two identities' contents apart, in words."""
    old, new = flatten(before), flatten(after)
    keys = (key for key in old | new if hash_json(old.get(key)) != hash_json(new.get(key)))
    return [TITLES.get(key, key.replace("preprocess.recipe.", "preprocess.")) for key in keys]


def _hashes(files: Iterable[Path]) -> list[tuple[str, str]]:
    """In an order that does not follow where the project lies."""
    return sorted((file.name, hash_once(file)) for file in files)


@functools.cache
def _script_files(script: Path) -> list[Path]:
    return reachable_sources([script], [script.parent])


@functools.cache
def _library_files() -> list[Path]:
    """The same for a wheel, which also holds the pipeline's files, as for a checkout."""
    files = (path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".html"))
    return [path for path in files if not path.is_relative_to(PACKAGE / "pipeline")]
