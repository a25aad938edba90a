"""Recognize an export folder, on disk or on the Hugging Face Hub."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from ptqflow.data.model_config.config import ModelConfig, typed
from ptqflow.data.model_config.sentence import MODULES, read_modules
from ptqflow.folders import contents
from ptqflow.folders.contents import CONFIG, GENAI_CONFIG, WEB_FOLDER, matching
from ptqflow.folders.folder import Kind, Layout, ModelFolder
from ptqflow.graph import hub
from ptqflow.graph.files import HUB_PREFIX, ModelSource, model_files
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import PathLike
from ptqflow.utils.redaction import redact

ONE_BY_ONE = (
    "Quantize each .onnx file by itself, on the inputs that ptqflow.record keeps while "
    "your own pipeline runs."
)
# onnxruntime-genai runs a further graph for each of these sections of its config.
GENAI_PARTS = ("encoder", "encoder_decoder_init", "embedding", "vision", "speech", "pipeline")
# A reranker of sentence-transformers may lack modules.json, but has one of these in its config.
RERANKER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}


@dataclasses.dataclass(frozen=True)
class _Files:
    label: str
    root: Path
    names: list[str]
    # Puts the named file under `root`, if it has to be downloaded.
    download: Callable[[str], object] = lambda name: None

    def fetch(self, name: str) -> Path:
        self.download(name)
        if not (path := self.root / name).is_file():
            raise InputError(f"{path} is a link to nothing.\nCopy or download the folder again.")
        return path

    def config(self, name: str) -> ModelConfig:
        return ModelConfig(self.fetch(name))


def is_folder(source: ModelSource) -> bool:
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        return not source.lower().endswith(".onnx")
    return isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir()


def open_folder(source: PathLike) -> ModelFolder:
    """Find the graphs that the folder's loader opens, and the files that go with them."""
    files = _files(source)
    graphs = _genai_graphs(files) if GENAI_CONFIG in files.names else _graphs(files)
    place = str(PurePosixPath(next(iter(graphs.values()))).parent)
    companions = tuple(files.fetch(name) for name in _companions(files, place))
    paths = {graph: files.fetch(name) for graph, name in graphs.items()}
    layout, kind = _layout(files, graphs), _kind(files, paths)
    return ModelFolder(files.root, layout, kind, paths, companions=companions)


def folder_files(folder: ModelFolder) -> list[Path]:
    """List every file that the result depends on: graphs, their data, and companions."""
    models = [file for path in folder.graphs.values() for file in model_files(path)]
    return [*dict.fromkeys(models), *folder.companions]


def _files(source: PathLike) -> _Files:
    """List the folder. An `onnx` folder with no config of its own stands for its parent."""
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        address = source.removeprefix(HUB_PREFIX).rstrip("/")
        root, names = hub.list_folder(address)
        if address.endswith(f"/{WEB_FOLDER}") and not {CONFIG, GENAI_CONFIG} & set(names):
            return _files(HUB_PREFIX + address.removesuffix(f"/{WEB_FOLDER}"))
        return _Files(redact(source), root, names, lambda name: hub.download(f"{address}/{name}"))
    if not (root := Path(source).expanduser().absolute()).is_dir():
        raise InputError(f"{source} is not a folder.\nGive the folder that holds the .onnx files.")
    has_config = (root / CONFIG).exists() or (root / GENAI_CONFIG).exists()
    if root.name == WEB_FOLDER and not has_config and (root.parent / CONFIG).exists():
        return dataclasses.replace(_files(root.parent), label=str(source))
    return _Files(str(source), root, contents.list_files(root))


def _graphs(files: _Files) -> dict[str, str]:
    if graphs := contents.find_graphs(files.names):
        return graphs
    found = [name for name in files.names if name.endswith(".onnx")]
    if not found:
        cure = "Export the model first: optimum-cli export onnx --model MODEL FOLDER."
        raise InputError(f"{files.label} holds no .onnx file.\n{cure}")
    if all(map(contents.VARIANT.search, found)):
        cause = f"{files.label} holds no float model, only {listing(found)}."
        raise InputError(f"{cause}\nGive the float export, or one of those files.")
    cause = f"{files.label} holds {listing(found)}, and ptqflow cannot tell how they run together."
    raise InputError(f"{cause}\nGive the subfolder of one model. Or: {ONE_BY_ONE}")


def _genai_graphs(files: _Files) -> dict[str, str]:
    model = typed(GENAI_CONFIG, files.config(GENAI_CONFIG).read(GENAI_CONFIG), "model", dict, {})
    decoder = typed(GENAI_CONFIG, model, "decoder", dict, {})
    if parts := [part for part in GENAI_PARTS if (model | decoder).get(part)]:
        cause = f"ptqflow runs a lone decoder, and the {GENAI_CONFIG} of {files.label} also has"
        raise InputError(f"{cause} {listing(parts)}.\n{ONE_BY_ONE}")
    if (name := str(PurePosixPath(str(decoder.get("filename"))))) not in files.names:
        cause = f"The {GENAI_CONFIG} of {files.label} names {name}, which is not in that folder."
        raise InputError(f"{cause}\nMend model.decoder.filename, or export the model again.")
    return {"model": name}


def _companions(files: _Files, graph_place: str) -> list[str]:
    names, patterns = files.names, [*contents.SETTINGS, *contents.DOCUMENTS]
    found = [name for place in ("", graph_place) for name in matching(names, place, patterns)]
    found += matching(names, "additional_chat_templates", ["*.jinja"])
    for module in read_modules(files.config(MODULES)) if MODULES in names else []:
        found += matching(names, str(module.folder), patterns)
        # The layers after the transformer are not in the graph, so they keep their own weights.
        if module.folder.parts and "Transformer" not in module.kind:
            weights = map(module.file, ("model.safetensors", "pytorch_model.bin"))
            found += [name for name in weights if name in names][:1]
    return sorted(set(found))


def _layout(files: _Files, graphs: dict[str, str]) -> Layout:
    if GENAI_CONFIG in files.names:
        return "genai"
    is_inside = all(name.startswith(f"{WEB_FOLDER}/") for name in graphs.values())
    if not (is_inside and CONFIG in files.names and contents.suits_the_web(graphs)):
        return "optimum"
    # Optimum and sentence-transformers use an `onnx` folder too, and need the plain names in it.
    is_theirs = {MODULES, f"{WEB_FOLDER}/{CONFIG}"} & set(files.names)
    is_reranker = RERANKER_KEYS & files.config(CONFIG).json.keys()
    return "optimum" if is_theirs or is_reranker else "transformers.js"


def _kind(files: _Files, paths: dict[str, Path]) -> Kind:
    config = ModelConfig(last := list(paths.values())[-1])
    inputs = [port.name for port in config.inputs]
    continues = any(name.startswith(("past", "encoder_hidden")) for name in inputs)
    # An embedder or a classifier that was made from a language model may still have its cache.
    predicts = any("logits" in p.name and len(p.shape or "???") == 3 for p in config.outputs)
    if last.name == "encoder_model.onnx" and config.json.get("is_encoder_decoder"):
        cause = "it has an encoder, but no decoder_model.onnx"
    elif len(paths) == 1 and not (continues and predicts):
        return "encoder"
    elif "input_ids" not in inputs:
        cause = f"{last.name} takes no input_ids"
    elif len(paths) == 1 and any("encoder" in name for name in inputs):
        cause = f"{last.name} reads an encoder's output, and there is no encoder_model.onnx"
    else:
        return "decoder" if len(paths) == 1 else "encoder-decoder"
    raise InputError(f"ptqflow cannot run the pipeline in {files.label}: {cause}.\n{ONE_BY_ONE}")
