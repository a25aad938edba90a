"""The user's float model as a set of named graphs, whether it is one file or an export folder."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from ptqflow.data.loader import Loader
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.samples import Samples
from ptqflow.folders.folder import DecodingOptions, ModelFolder
from ptqflow.folders.open import folder_files, is_folder, open_folder
from ptqflow.folders.record import record
from ptqflow.folders.runners.whisper import is_whisper
from ptqflow.graph.feeding import FeedingOptions, with_feeding
from ptqflow.graph.files import HUB_PREFIX, ModelSource, load_model, locate_model, model_files
from ptqflow.runtime.observe import float_runner
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike

# The name of a model's graph, if it has only one.
ONLY = "model"


@dataclass(frozen=True)
class FloatModel:
    # The graphs in running order.
    graphs: dict[str, ir.Model]
    # The model's file or folder on this machine. A ModelProto has none.
    path: Path | None = None
    # The file or hf:// address beside which the tokenizer and the config files lie.
    location: PathLike | None = None
    folder: ModelFolder | None = None

    @classmethod
    def open(
        cls, source: ModelSource, feeding: FeedingOptions, decoding: DecodingOptions
    ) -> "FloatModel":
        is_proto = isinstance(source, onnx.ModelProto)
        folder = open_folder(source) if not is_proto and is_folder(source) else None
        if decoding != DecodingOptions() and (folder is None or folder.kind != "encoder-decoder"):
            cause = "model.language and model.max_new_tokens are for an encoder-decoder's folder."
            raise InputError(f"{cause}\nUnset them, or give the folder.")
        if folder and decoding.language and not is_whisper(ModelConfig(folder.entry)):
            cure = (
                "Unset it. A translator's goes in generation_config.json, as forced_bos_token_id."
            )
            raise InputError(f"model.language is for Whisper, and this is another model.\n{cure}")
        if folder and (feeding.pin or feeding.states):
            raise InputError(
                "A folder's graphs must keep the inputs that its library feeds.\n"
                "Unset model.pin and model.states, or give the path of one .onnx file."
            )
        if folder:
            graphs = {name: load_model(path) for name, path in folder.graphs.items()}
            return cls(graphs, folder.root, folder.entry, replace(folder, decoding=decoding))
        path = None if is_proto else locate_model(source)
        location = source if isinstance(source, str) and source.startswith(HUB_PREFIX) else path
        return cls({ONLY: with_feeding(load_model(path or source), feeding)}, path, location)

    @property
    def entry(self) -> ir.Model:
        """The graph that the user's data goes into."""
        return next(iter(self.graphs.values()))

    def adapt(self, loader: Loader) -> Loader:
        """Let a loader run the model, to fill its states. A folder's runner fills its own cache."""
        loader.folder_kind = self.folder.kind if self.folder else None
        loader.run = float_runner(self.entry) if loader.folder_kind in (None, "encoder") else None
        return loader

    def inputs(self, requests: Samples | None, into: Path | None = None) -> dict[str, Samples]:
        """Run the model on the user's samples, and return the inputs that reach each graph."""
        if requests is None:
            return {}
        return record(self.folder, requests, into) if self.folder else {ONLY: requests}


def config_location(source: str) -> PathLike:
    """Return `FloatModel.location`, without loading a single file's model."""
    return open_folder(source).entry if is_folder(source) else source


def float_files(source: PathLike) -> list[Path]:
    """List the files that make up a model: its graphs, their weights, and a folder's configs."""
    if is_folder(source):
        return folder_files(open_folder(source))
    return model_files(locate_model(source))


def graph_folder(folder: Path, name: str) -> Path:
    """Where a graph's files lie in a stored result. Each of several graphs has a subfolder."""
    return folder if name == ONLY else folder / name
