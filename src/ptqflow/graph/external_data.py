"""Find and check the files in which a model keeps its weights."""

import os
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph.storage import all_graphs, external_tensor
from ptqflow.utils.errors import InputError


def attach_external_data(model: ir.Model, path: Path) -> None:
    """Point each external tensor at its data file, after checking that file."""
    folders = _data_folders(path)

    def attached(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        return external_tensor(tensor, _checked_data_file(tensor, path, folders))

    inner = (node for function in model.functions.values() for node in function.all_nodes())
    if any(isinstance(a.value, ir.ExternalTensor) for n in inner for a in n.attributes.values()):
        # onnx-ir neither loads nor saves the external data of functions.
        common.InlinePass()(model)
        common.RemoveUnusedFunctionsPass()(model)
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = attached(value.const_value)
        for node in graph:
            for key, entry in list(node.attributes.items()):
                if isinstance(entry.value, ir.ExternalTensor):
                    node.attributes[key] = ir.AttrTensor(key, attached(entry.value))


def _data_folders(path: Path) -> list[Path]:
    """Return where a linked data file may lie: beside the model, or in Hugging Face's cache."""
    folder = path.parent.resolve()
    repositories = [above.parent for above in folder.parents if above.name == "snapshots"]
    # That cache has a folder of blobs in each repository, and one that all repositories share.
    stores = [
        parent / "blobs"
        for repository in repositories
        for parent in (repository, repository.parent)
    ]
    return [folder, path.resolve().parent, *stores]


def _checked_data_file(tensor: ir.ExternalTensor, path: Path, folders: list[Path]) -> Path:
    """A model may come from anyone, so it may not refer to files outside its folder."""
    location = Path(os.path.normpath(tensor.location))
    real = (data := path.parent / location).resolve()
    if location.anchor or ".." in location.parts or not any(map(real.is_relative_to, folders)):
        raise InputError(
            f"{path} reads weights from {tensor.location}, outside its own folder.\n"
            "Save the model with its data file beside it, as a file and not a link."
        )
    if not real.is_file() or real.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise InputError(
            f"{path} keeps weights in {tensor.location}, which is missing or cut short.\n"
            "Copy that file, whole, beside the model."
        )
    if real.stat().st_nlink > 1:
        raise InputError(
            f"{real} is a hard link, which ONNX refuses as external data.\nReplace it with a copy."
        )
    return data
