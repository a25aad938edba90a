"""`ptqflow init`: copy the pipeline's files into a folder, and overwrite nothing."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from ptqflow.data.files.folders import list_files
from ptqflow.data.listing import list_entries
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import AUTO
from ptqflow.folders.source import FloatModel
from ptqflow.graph.files import HUB_PREFIX
from ptqflow.tasks.registry import DEFAULT, task_name
from ptqflow.transforms.normalize import refuse_if_quantized
from ptqflow.utils.errors import InputError, brief, listing
from ptqflow.utils.files import write_bytes
from ptqflow.utils.project import pipeline_files
from ptqflow.workflow.config import ModelOptions, build_config, nested
from ptqflow.workflow.layout import OUTS, SETTINGS, enclosing
from ptqflow.workflow.yaml_editing import dump_edited, load_editable

log = logging.getLogger(__name__)

PARAMS = Path("params.yaml")
PIPELINE = ("stages", "conf", "dvc.yaml", "params.yaml")
EXAMPLE = ("data/fashion", "models/fashion.onnx")
PATHS = ("model.path", "data.calibration", "data.evaluation", "data.classes")
# TensorFlow's ImageNet classifiers put a background class in front of the 1000 classes.
IMAGENET_WITH_BACKGROUND = 1001
# Lines for .gitignore. DVC adds the stages' outputs itself.
IGNORED = ("/.ptqflow", "/mlflow.db*", "/mlruns", ".*.partial", "__pycache__")


def init(destination: Path, arguments: dict[str, str]) -> None:
    """Create a project with the settings in `arguments`. With no settings, copy the example."""
    folder, templates = destination.expanduser().resolve(), pipeline_files()
    contents = {}
    for template in PIPELINE if arguments else PIPELINE + EXAMPLE:
        path = templates / template
        for file in list_files(path) if path.is_dir() else [path]:
            contents[file.relative_to(templates)] = file.read_bytes()
    if arguments:
        contents |= _files_for_model(folder, contents[PARAMS], arguments)
    present = {name: folder / name for name in contents if os.path.lexists(folder / name)}
    on_disk = {name: path.read_bytes() for name, path in present.items() if path.is_file()}
    conflicts = [name for name in present if on_disk.get(name) != contents[name]]
    if not (folder / "stages/configure.py").exists():
        # DVC would delete anything that lies where a stage's output goes.
        conflicts += [out for out in (*OUTS.values(), SETTINGS) if (folder / out).exists()]
        if conflicts:
            raise InputError(
                f"{folder} already has {listing(conflicts, 4)}, and nothing is ever overwritten.\n"
                f"Give the pipeline a folder of its own: ptqflow init {destination / 'quantize'}"
            )
    if arguments and PARAMS in conflicts:
        cause = f"{folder} has its params.yaml already, and nothing is ever overwritten."
        raise InputError(f"{cause}\nSet {listing(arguments)} there, or choose another folder.")
    for name, content in contents.items():
        if name not in present:
            write_bytes(folder / name, content)
    if conflicts:
        log.warning("Kept your own %s.", listing(conflicts))
    _ensure_repository(folder)
    log.info("Ready. In %s, run `dvc repro`. Commit before the first `dvc exp run`.", folder)


def _files_for_model(folder: Path, template: bytes, arguments: dict[str, str]) -> dict[Path, bytes]:
    """params.yaml for the user's model and data, and any recipe or class list that it names."""
    if not {"model.path", "data.calibration"} <= arguments.keys():
        raise InputError("Your project needs a model and data.\nGive --model and --calibration.")
    model, files = ModelOptions(arguments["model.path"]).open(), {}
    refuse_if_quantized(model.entry)
    config = ModelConfig(model.location, model.entry)
    settings, origin = _first_settings(model, config, arguments)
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
    return files | {PARAMS: _filled_in(template, settings, origin)}


def _filled_in(template: bytes, settings: dict[str, Any], recipe_origin: str | None) -> bytes:
    params = load_editable(template)
    for key, value in nested(settings).items():
        if isinstance(value, dict):
            params[key].update(value)
        else:
            params[key] = value
    if recipe_origin:
        # ruamel.yaml keeps the comment on `recipe` and the lines after it in one token.
        # Replace only the token's first line.
        token = params.ca.items["recipe"][2]
        token.value = f"# from {recipe_origin}\n" + token.value.partition("\n")[2]
    return dump_edited(params, spell_null=True)


def _portable(path: str, folder: Path) -> str:
    """Make `path` relative if it is in the project's repository, so that it works in a clone."""
    if path.startswith(HUB_PREFIX):
        return path
    absolute = Path(path).expanduser().absolute()
    absolute = absolute.parent.resolve() / absolute.name
    inside = absolute.is_relative_to(enclosing(folder, ".git") or folder)
    return Path(os.path.relpath(absolute, folder) if inside else absolute).as_posix()


def _first_settings(
    model: FloatModel, config: ModelConfig, arguments: dict[str, str]
) -> tuple[dict[str, Any], str | None]:
    """Return a new project's settings, and where `recipe=auto` found the recipe, or None."""
    settings: dict[str, Any] = {"data.evaluation": None} | settings_from_shapes(config)
    if model.folder:  # Its library feeds every input.
        settings.pop("model.pin", None)
    settings["recipe"] = None if "preprocess.function" in arguments else AUTO
    settings |= arguments
    checked = build_config(nested(settings))
    loader = model.adapt(checked.preprocess.loader(model.entry, checked.data))
    loader.looks_for_labels = True
    # List each data set to validate it. The evaluation data, if given, decides the task.
    for role in ("calibration", "evaluation"):
        if source := arguments.get(f"data.{role}"):
            entries = list_entries(source, loader.function is not None, loader.takes_text, role)
    loader.check_recipe(entries[0].kind)
    origin = checked.preprocess.auto.origin if loader.is_auto else None
    task = task_name(entries, None, loader)
    # Only init guesses the task from masks or target images found beside the data. If the pipeline
    # would choose another task without them, write the guessed task into params.yaml.
    loader.looks_for_labels = False
    if task != task_name(entries, None, loader):
        settings["preprocess.task"] = task
    if task != DEFAULT or origin:
        log.info("The task is %s, with recipe %s.", task, settings["recipe"])
    return settings, origin


def settings_from_shapes(model_config: ModelConfig) -> dict[str, Any]:
    """The settings that follow from the model's inputs and outputs, whatever the recipe is."""
    settings: dict[str, Any] = {}
    if (model_config.outputs[0].shape or ())[-1:] == (IMAGENET_WITH_BACKGROUND,):
        settings["data.label_offset"] = 1
    # DETR's pixel_mask marks the padding in a batch. A single image has none, so it is all ones.
    if any(port.name == "pixel_mask" for port in model_config.inputs):
        settings["model.pin"] = {"pixel_mask": 1}
    return settings


def _ensure_repository(folder: Path) -> None:
    """Run `git init` and `dvc init` where needed, and add our lines to .gitignore."""
    if (git_root := enclosing(folder, ".git")) is None:
        _run(folder, "git", "init", "--quiet")
        git_root = folder
    dvc = sys.executable, "-m", "dvc"
    if (dvc_root := enclosing(folder, ".dvc")) is None or not dvc_root.is_relative_to(git_root):
        _run(folder, *dvc, "init", "--quiet", *([] if git_root == folder else ["--subdir"]))
        with (folder / ".dvc/config").open("a") as config:
            config.write("[core]\n    analytics = false\n    check_update = false\n")
    elif _run(folder, *dvc, "config", "hydra.enabled", check=False).strip().lower() == "true":
        log.warning("DVC's hydra.enabled is on, which would erase edits. Switch it off.")
    ignore = folder / ".gitignore"
    present = ignore.read_bytes() if ignore.exists() else b""
    if missing := [line for line in IGNORED if line.encode() not in present.splitlines()]:
        gap = "\n" if present and not present.endswith(b"\n") else ""
        with ignore.open("a", encoding="utf-8") as file:
            file.write(gap + "\n".join(missing) + "\n")


def _run(folder: Path, *command: str, check: bool = True) -> str:
    environment = os.environ | {"DVC_NO_ANALYTICS": "1"}
    try:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError(f"{command[0]} is not installed.\nInstall it, and try again.") from None
    if check and done.returncode:
        cause = brief(done.stderr)
        raise InputError(f"`{' '.join(command)}` failed: {cause}\nFix that, and run init again.")
    return done.stdout
