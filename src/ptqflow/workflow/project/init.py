"""`ptqflow init`: copy the pipeline's files into a folder, and overwrite nothing."""

import logging
import os
from pathlib import Path
from typing import Any

from ptqflow.data.files.folders import list_files
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import AUTO
from ptqflow.graph.files import HUB_PREFIX, load_model
from ptqflow.transforms.normalize import refuse_if_quantized
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import write_bytes
from ptqflow.utils.project import pipeline_files
from ptqflow.workflow.config import nested
from ptqflow.workflow.layout import OUTS, SETTINGS
from ptqflow.workflow.project.repository import enclosing, ensure_repository
from ptqflow.workflow.project.settings import first_settings
from ptqflow.workflow.yaml_editing import dump_edited, load_editable

log = logging.getLogger(__name__)

PARAMS = Path("params.yaml")
PIPELINE = ("stages", "conf", "dvc.yaml", "params.yaml")
EXAMPLE = ("data/fashion", "models/fashion.onnx")
PATHS = ("model.path", "data.calibration", "data.evaluation", "data.classes")


def init(destination: Path, arguments: dict[str, str]) -> None:
    """`arguments` names the model, data and recipe by dotted key. With none, use the example."""
    folder, templates = destination.expanduser().resolve(), pipeline_files()
    contents = {}
    for template in PIPELINE if arguments else PIPELINE + EXAMPLE:
        path = templates / template
        for file in list_files(path) if path.is_dir() else [path]:
            contents[file.relative_to(templates)] = file.read_bytes()
    if arguments:
        contents |= _files_for_model(folder, contents[PARAMS], arguments)
    present = [name for name in contents if os.path.lexists(folder / name)]
    conflicts = [
        name
        for name in present
        if not (folder / name).is_file() or (folder / name).read_bytes() != contents[name]
    ]
    if not (folder / "stages/configure.py").exists():
        # DVC would delete anything that lies where a stage's output goes.
        conflicts += [out for out in (*OUTS.values(), SETTINGS) if (folder / out).exists()]
        if conflicts:
            raise InputError(
                f"{folder} already has {listing(conflicts, 4)}, and nothing is ever overwritten.\n"
                f"Give the pipeline a folder of its own: ptqflow init {destination / 'quantize'}"
            )
    if arguments and PARAMS in conflicts:
        raise InputError(
            f"{folder} has its params.yaml already, and nothing is ever overwritten.\n"
            f"Set {listing(arguments)} there, or choose another folder."
        )
    for name, content in contents.items():
        if name not in present:
            write_bytes(folder / name, content)
    if conflicts:
        log.warning("Kept your own %s.", listing(conflicts))
    ensure_repository(folder)
    log.info("Ready. In %s, run `dvc repro`. Commit before the first `dvc exp run`.", folder)


def _files_for_model(folder: Path, template: bytes, arguments: dict[str, str]) -> dict[Path, bytes]:
    """params.yaml for the user's model and data, and any recipe or class list that it names."""
    if not {"model.path", "data.calibration"} <= arguments.keys():
        raise InputError(
            "A project of your own needs a model and data.\nGive --model and --calibration."
        )
    model, files = load_model(arguments["model.path"]), {}
    refuse_if_quantized(model)
    config = ModelConfig(arguments["model.path"], model)
    settings, recipe_comment = first_settings(model, config, arguments)
    settings |= {key: _portable(arguments[key], folder) for key in PATHS if key in arguments}
    source, _, name = arguments.get("preprocess.function", "").rpartition(":")
    if source.endswith(".py"):
        settings["preprocess.function"] = f"{_portable(source, folder)}:{name}"
    if (recipe := Path(settings["recipe"] or "").expanduser()).is_file():
        files[Path("conf/recipe", f"{recipe.stem}.yaml")] = recipe.read_bytes()
    if "data.classes" not in arguments and settings["recipe"] != AUTO and config.metadata_classes:
        lines = (f"{name}\n" for name in config.metadata_classes.names)
        files[Path("data/classes.txt")] = "".join(lines).encode()
        settings["data.classes"] = "data/classes.txt"
    settings["recipe"] = recipe.stem or None
    return files | {PARAMS: _filled_in(template, settings, recipe_comment)}


def _filled_in(template: bytes, settings: dict[str, Any], recipe_comment: str) -> bytes:
    params = load_editable(template)
    for key, value in nested(settings).items():
        if isinstance(value, dict):
            params[key].update(value)
        else:
            params[key] = value
    if recipe_comment:
        # This token holds the key's own comment, and then all lines up to the next key.
        token = params.ca.items["recipe"][2]
        token.value = f"# {recipe_comment}\n" + token.value.partition("\n")[2]
    return dump_edited(params, spell_null=True)


def _portable(path: str, folder: Path) -> str:
    """Make a path relative to the project if both are in one repository, so a clone finds it."""
    if path.startswith(HUB_PREFIX):
        return path
    absolute = Path(path).expanduser().absolute()
    absolute = absolute.parent.resolve() / absolute.name
    inside = absolute.is_relative_to(enclosing(folder, ".git") or folder)
    return Path(os.path.relpath(absolute, folder) if inside else absolute).as_posix()
