"""Write quantized graphs as a folder that the float folder's loader opens."""

import contextlib
import filecmp
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from ptqflow.data.model_config.config import ModelConfig, typed
from ptqflow.folders import contents
from ptqflow.folders.contents import CONFIG, WEB_FOLDER, matching
from ptqflow.folders.folder import Layout, ModelFolder
from ptqflow.graph import files
from ptqflow.utils.errors import ExistsError, InputError, listing
from ptqflow.utils.files import clear_leftovers, scratch_beside, write_json

log = logging.getLogger(__name__)

Dtype = Literal["q8", "q4", "q4f16", "fp16"]
# transformers.js chooses among the files of a graph by these endings.
SUFFIXES = {"q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16", "fp16": "_fp16"}
WEB_KEY, DATA_KEY = "transformers.js_config", "use_external_data_format"
# The keys under WEB_KEY that describe model files, so that the float folder's values do not hold.
FILE_KEYS = ("dtype", DATA_KEY, "kv_cache_dtype")
FLOAT_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def check_folder_destination(
    out: Path,
    folder: ModelFolder,
    overwrite: bool,
    dtype: Dtype = "q8",
    layout: Layout | None = None,
) -> None:
    """Refuse an unusable output folder now, and not after the model has been quantized."""
    names, copies = _graph_names(folder, dtype, layout).values(), _copies(folder, layout)
    real, root = out.resolve(), folder.root.resolve()
    sources = (path.resolve() for path in (root, *folder.graphs.values()))
    if real.is_relative_to(root) or any(path.is_relative_to(real) for path in sources):
        cause = f"{out} overlaps the float model's folder, which is never written to."
        raise InputError(f"{cause}\nChoose a folder beside it.")
    if out.suffix == ".onnx" or any(path.is_file() for path in (real, *real.parents)):
        raise InputError(
            f"{out} is no name for a folder.\nA folder's result is a folder: name one."
        )
    present = contents.list_files(out)
    # The report may be written into the folder before the model is.
    if all(name.endswith(".html") for name in present):
        return
    # The same model in other dtypes may stay, since transformers.js tells them apart.
    is_extended = _is_web(folder, layout) and _has_same_settings(out, copies)
    kept = _siblings(folder, dtype, layout) if is_extended else []
    if not overwrite and (not is_extended or any(name in present for name in names)):
        cure = "Choose another name, or pass force_overwrite=True (--force)."
        raise ExistsError(f"{out} exists.\n{cure}")
    loaded = [name for name in present if name.endswith(".onnx")]
    loaded += matching(present, "", [*contents.SETTINGS, *FLOAT_WEIGHTS])
    if strangers := [name for name in loaded if name not in (*names, *copies, *kept)]:
        cause = f"{out} holds {listing(strangers)}, which a loader could take for this model's."
        raise InputError(f"{cause}\nChoose another folder, or move those files out of it.")
    for place in {(out / name).parent for name in (*names, *copies)}:
        if place.resolve().is_relative_to(root):
            raise InputError(f"{place} is a link into the float model's folder.\nRemove the link.")


def write_folder(
    folder: ModelFolder,
    models: Mapping[str, ir.Model],
    out: Path,
    dtype: Dtype = "q8",
    layout: Layout | None = None,
    overwrite: bool = False,
) -> dict[str, Path]:
    """Write all or nothing, and return each graph's path. Other files in `out` stay as they are.

    The layout is the float folder's, unless `layout` asks for that of transformers.js.
    """
    check_folder_destination(out, folder, overwrite, dtype, layout)
    names, copies = _graph_names(folder, dtype, layout), _copies(folder, layout)
    # An existing folder may be a mounted disk, so its scratch folder lies inside it.
    anchor = out / "ptqflow" if out.exists() else out.resolve()
    clear_leftovers(anchor)
    with scratch_beside(anchor) as scratch:
        fresh = scratch / "new"
        for name in *names.values(), *copies:
            (fresh / name).parent.mkdir(parents=True, exist_ok=True)
        for name, source in copies.items():
            if not (_is_document(name) and (out / name).exists()):
                shutil.copyfile(source, fresh / name)
        data_suffix = ".data" if folder.layout == "genai" else "_data"
        for graph, name in names.items():
            _save(models[graph], fresh / name, data_suffix)
        if _is_web(folder, layout):
            has_others = any((out / name).exists() for name in _siblings(folder, dtype, layout))
            earlier = _web_settings(out / CONFIG) if has_others else {}
            saved = [fresh / name for name in names.values()]
            _describe_for_the_web(fresh / CONFIG, saved, dtype, earlier)
        if out.exists():
            _move_in(fresh, out, scratch / "former", data_suffix)
        else:
            fresh.rename(anchor)
    used = {*folder.graphs.values(), *folder.companions}
    beside = {path for file in used for path in file.parent.glob("[!.]*") if path.is_file()}
    if left_out := sorted(path.name for path in beside - used if not path.name.endswith("data")):
        log.info("Not copied: %s.", listing(left_out))
    return {graph: out / name for graph, name in names.items()}


def _is_web(folder: ModelFolder, layout: Layout | None) -> bool:
    return (layout or folder.layout) == "transformers.js"


def _is_document(name: str) -> bool:
    return any(map(Path(name).match, contents.DOCUMENTS))


def _graph_names(folder: ModelFolder, dtype: str, layout: Layout | None) -> dict[str, str]:
    if not _is_web(folder, layout):
        return {g: path.relative_to(folder.root).as_posix() for g, path in folder.graphs.items()}
    has_config = CONFIG in _copies(folder, layout)
    if folder.layout == "genai" or not has_config or not contents.suits_the_web(folder.graphs):
        raise InputError(
            f"transformers.js needs a {CONFIG} and a merged decoder, unlike {folder.root}.\n"
            "Export the model with `optimum-cli export onnx`, without --no-post-process."
        )
    stems = {g: Path(contents.VARIANT.sub("", p.name)).stem for g, p in folder.graphs.items()}
    if len(stems) == 1 and folder.layout != "transformers.js":
        stems = {"model": "model"}
    return {graph: f"{WEB_FOLDER}/{stem}{SUFFIXES[dtype]}.onnx" for graph, stem in stems.items()}


def _siblings(folder: ModelFolder, dtype: str, layout: Layout | None) -> list[str]:
    return [
        name for d in SUFFIXES if d != dtype for name in _graph_names(folder, d, layout).values()
    ]


def _copies(folder: ModelFolder, layout: Layout | None) -> dict[str, Path]:
    copies = {path.relative_to(folder.root).as_posix(): path for path in folder.companions}
    if not _is_web(folder, layout):
        return copies
    # transformers.js reads its settings from the top, even if they lay beside the graphs.
    return {name.removeprefix(f"{WEB_FOLDER}/"): path for name, path in copies.items()}


def _has_same_settings(out: Path, copies: Mapping[str, Path]) -> bool:
    def is_same(name: str, source: Path) -> bool:
        if name != CONFIG:
            return filecmp.cmp(source, out / name, shallow=False)
        ours, theirs = (ModelConfig(path).json | {WEB_KEY: None} for path in (source, out / name))
        return ours == theirs

    settings = {name: path for name, path in copies.items() if not _is_document(name)}
    return all((out / name).is_file() and is_same(name, path) for name, path in settings.items())


def _save(model: ir.Model, path: Path, data_suffix: str) -> None:
    if files.weight_bytes(model) <= files.MAX_EMBEDDED_BYTES:
        files.save_model(model, path)
    else:
        ir.save(model, path, format="protobuf", external_data=path.name + data_suffix)


def _web_settings(path: Path) -> dict[str, Any]:
    return dict(typed(CONFIG, ModelConfig(path).json, WEB_KEY, dict, {}))


def _describe_for_the_web(
    path: Path, saved: list[Path], dtype: str, earlier: Mapping[str, Any]
) -> None:
    """Tell transformers.js of the files. The first dtype in a folder stays its default."""

    def without_files(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key not in FILE_KEYS}

    settings = without_files(_web_settings(path))
    if devices := typed(CONFIG, settings, "device_config", dict):
        settings["device_config"] = {name: without_files(own) for name, own in devices.items()}
    settings = settings | {"dtype": dtype} | dict(earlier)
    own = {file.name: int(Path(f"{file}_data").exists()) for file in saved}
    settings[DATA_KEY] = typed(CONFIG, settings, DATA_KEY, dict, {}) | own
    write_json(path, ModelConfig(path).json | {WEB_KEY: settings})


def _move_in(fresh: Path, out: Path, former: Path, data_suffix: str) -> None:
    """Replace files in `out`, and undo that on any error.

    The old graphs leave first and the new ones come last. So even a killed process leaves no mix
    of two models that would load.
    """
    new = sorted(contents.list_files(fresh), key=lambda name: name.endswith(".onnx"))
    data = [name + data_suffix for name in new if name.endswith(".onnx")]
    old = [name for name in dict.fromkeys([*reversed(new), *data]) if (out / name).is_file()]
    moves = [(out / name, former / name) for name in old] + [(fresh / n, out / n) for n in new]
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.replace(destination)
            undo.callback(destination.replace, source)
        undo.pop_all()
