"""Where each graph of a model lies in the stages' folders."""

from pathlib import Path

from ptqflow.data.samples import Samples
from ptqflow.folders.source import ONLY, graph_folder

MODEL = "model.onnx"
RUNNING_ORDER = (ONLY, "encoder", "decoder", "decoder_with_past")


def graph_folders(result: Path) -> dict[str, Path]:
    """Find the folder of each graph in a stage's result."""
    folders = {name: graph_folder(result, name) for name in RUNNING_ORDER}
    return {name: folder for name, folder in folders.items() if (folder / MODEL).is_file()}


def recorded(prepared: Path, role: str) -> Path:
    """The folder for the inputs that were recorded while a folder's pipeline ran on a split."""
    return prepared / "recorded" / role


def graph_inputs(prepared: Path, role: str, name: str) -> Samples:
    """Open a graph's inputs: its recorded ones, or else the split itself."""
    own = recorded(prepared, role) / name
    return Samples.open(own if own.exists() else prepared / role)
