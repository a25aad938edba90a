"""Copy the pipeline's files into a folder, overwriting nothing."""

import io
import logging
import os
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from ptqflow.data.files.folders import list_files
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import AUTO
from ptqflow.graph.files import HUB_PREFIX, load_model
from ptqflow.transforms.normalize import refuse_if_quantized
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import scratch_beside
from ptqflow.utils.project import pipeline_files
from ptqflow.workflow.config import nested
from ptqflow.workflow.layout import OUTS, SETTINGS
from ptqflow.workflow.project.repository import enclosing, ensure_repository
from ptqflow.workflow.project.settings import first_settings

log = logging.getLogger(__name__)

PIPELINE = ("stages", "conf", "dvc.yaml", "params.yaml")
EXAMPLE = ("data/fashion", "models/fashion.onnx")
PATHS = ("model.path", "data.calibration", "data.evaluation", "data.classes")


def init(place: Path, given: dict[str, str]) -> None:
    """`given` has the user's model, data and recipe by flat key. If it is empty, the example's."""
    folder, source = place.expanduser().resolve(), pipeline_files()
    contents = {
        file.relative_to(source): file.read_bytes()
        for path in (source / name for name in (*PIPELINE, *(() if given else EXAMPLE)))
        for file in (list_files(path) if path.is_dir() else [path])
    }
    if given:
        contents |= _own_files(folder, contents[Path("params.yaml")], given)
    present = [
        name for name in contents if (folder / name).exists() or (folder / name).is_symlink()
    ]
    others = [
        n for n in present if not (folder / n).is_file() or (folder / n).read_bytes() != contents[n]
    ]
    if not (folder / "stages/configure.py").exists():
        # DVC would delete these before it runs their stages.
        others += [out for out in (*OUTS.values(), SETTINGS) if (folder / out).exists()]
        if others:
            raise InputError(
                f"{folder} already has {listing(others, 4)}, and nothing is ever overwritten.\n"
                f"Give the pipeline a folder of its own: ptqflow init {place / 'quantize'}"
            )
    if given and Path("params.yaml") in others:
        raise InputError(
            f"{folder} has its params.yaml already, and nothing is ever overwritten.\n"
            f"Set {listing(given)} there, or choose another folder."
        )
    for name in (name for name in contents if name not in present):
        with scratch_beside(folder / name) as scratch:
            (scratch / "new").write_bytes(contents[name])
            (scratch / "new").rename(folder / name)
    if others:
        log.warning("Kept your own %s.", listing(others))
    ensure_repository(folder)
    log.info("Ready. In %s, run `dvc repro`. Commit before the first `dvc exp run`.", folder)


class _NullRepresenter(RoundTripRepresenter):
    """Writes None as `null`. As a subclass, it changes no other YAML writer."""


_NullRepresenter.add_representer(
    type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
)


def _own_files(folder: Path, template: bytes, given: dict[str, str]) -> dict[Path, bytes]:
    if not {"model.path", "data.calibration"} <= given.keys():
        raise InputError(
            "A project of your own needs a model and data.\nGive --model and --calibration."
        )
    model, files = load_model(given["model.path"]), {}
    refuse_if_quantized(model)
    model_config = ModelConfig(given["model.path"], model)
    settings, remark = first_settings(model, model_config, given)
    settings |= {key: _portable(given[key], folder) for key in PATHS if key in given}
    place, _, name = given.get("preprocess.function", "").rpartition(":")
    if place.endswith(".py"):
        settings["preprocess.function"] = f"{_portable(place, folder)}:{name}"
    if (recipe := Path(settings["recipe"] or "").expanduser()).is_file():
        files[Path("conf/recipe", f"{recipe.stem}.yaml")] = recipe.read_bytes()
    if "data.classes" not in given and settings["recipe"] != AUTO and model_config.metadata_classes:
        files[Path("data/classes.txt")] = "\n".join(
            [*model_config.metadata_classes.names, ""]
        ).encode()
        settings["data.classes"] = "data/classes.txt"
    yaml = YAML()
    yaml.width, yaml.Representer = 2**16, _NullRepresenter
    params = yaml.load(template)
    for key, value in nested(settings | {"recipe": recipe.stem or None}).items():
        if isinstance(value, dict):
            params[key].update(value)
        else:
            params[key] = value
    if remark:
        params.ca.items["recipe"][2].value = (
            f"# {remark}\n" + params.ca.items["recipe"][2].value.partition("\n")[2]
        )
    yaml.dump(params, text := io.BytesIO())
    return files | {Path("params.yaml"): text.getvalue()}


def _portable(path: str, folder: Path) -> str:
    """From the project's folder if it lies in the same repository, so that a clone finds it."""
    if path.startswith(HUB_PREFIX):
        return path
    whole = Path(path).expanduser().absolute()
    whole = whole.parent.resolve() / whole.name
    inside = whole.is_relative_to(enclosing(folder, ".git") or folder)
    return Path(os.path.relpath(whole, folder) if inside else whole).as_posix()
