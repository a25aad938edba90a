"""Reading and writing model files, with their external data."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph.hub import download_model
from ptqflow.graph.metadata import strip_stack_traces
from ptqflow.graph.shapes import forget_inner_types
from ptqflow.graph.sparse import densify
from ptqflow.graph.storage import all_graphs, external_files, external_tensor, stored_tensors
from ptqflow.graph.zipmap import unzip_maps, zip_maps
from ptqflow.utils.errors import ExistsError, InputError, brief
from ptqflow.utils.files import PathLike, hash_file, hash_json, scratch_beside, write_bytes

ModelSource = PathLike | onnx.ModelProto

# Protobuf holds 2 GiB; the rest is room for the graph.
MAX_EMBEDDED_BYTES = 1_900_000_000
HUB_PREFIX = "hf://"
ENCRYPTED_START = b"ptqflow-encrypted"
FOREIGN_STARTS = {
    ENCRYPTED_START: "It is encrypted: open it with ptqflow.load_encrypted.",
    b"PK\x03\x04": "It is a zip archive, as PyTorch and Keras write: export the model to ONNX.",
    b"\x89HDF": "It is an HDF5 file, as Keras writes: export the model to ONNX.",
    b"\x80": "It is a Python pickle, which is never loaded: export the model to ONNX.",
    b"version https://git-lfs": "It is a Git LFS pointer: run `git lfs pull`.",
}


def load_model(source: ModelSource) -> ir.Model:
    """Load a model from a file, an hf:// address or a proto. External data is read on demand.

    Stack traces are dropped here, so that nothing made from the model can carry them.
    """
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        model, label = _convert(proto, "The ModelProto"), "The ModelProto"
        if external_files(model):
            raise InputError(f"{label} lacks its external data.\nPass the model's path instead.")
    else:
        path = locate_model(source)
        model, label = _parse(path), str(path)
        _attach_external_data(model, path)
    if not model.graph.outputs or not model.opset_imports:
        raise InputError(f"{label} holds no ONNX graph.\nExport or download the model again.")
    return strip_stack_traces(model)


def locate_model(source: PathLike) -> Path:
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        return download_model(source.removeprefix(HUB_PREFIX))
    if not isinstance(source, str) and not hasattr(source, "__fspath__"):
        raise InputError(
            f"A {type(source).__name__} is not a model.\n"
            "Pass the path of an .onnx file, or an onnx.ModelProto."
        )
    path = Path(source).expanduser()
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"The model {path} {cause}.\nGive the path of an .onnx file.")
    return path.absolute()


def save_model(model: ir.Model, path: Path) -> None:
    """Write one file, or past protobuf's limit a second one named PATH.data."""
    if weight_bytes(model) <= MAX_EMBEDDED_BYTES:
        write_bytes(path, to_proto(model).SerializeToString())
        return
    data = path.with_name(f"{path.name}.data")
    if not data.exists():
        _save_with_data(model, path, data)
        return
    # Two files cannot be renamed at once, so the model first moves to a data file of its own.
    # It stays there if PATH.data is some other model's.
    is_replaced = _reads(path, data)
    spare = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.data")
    _save_with_data(model, path, spare)
    if is_replaced:
        _save_with_data(model, path, data)
        spare.unlink()


def _save_with_data(model: ir.Model, path: Path, data: Path) -> None:
    with scratch_beside(path) as scratch:
        ir.save(model, scratch / path.name, format="protobuf", external_data=data.name)
        (scratch / data.name).replace(data)
        (scratch / path.name).replace(path)


def _reads(path: Path, data: Path) -> bool:
    try:
        return any(map(data.samefile, model_files(path)))
    except (InputError, OSError):
        return False


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """As users get it."""
    zip_maps(proto := to_array_proto(model))
    return proto


def to_array_proto(model: ir.Model) -> onnx.ModelProto:
    """A proto that holds all its data, and gives scores as arrays."""
    if external_files(model):
        model = ir.external_data.load_to_model(model.clone())
    return ir.to_proto(model)


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in stored_tensors(model))


def graph_bytes(model: ir.Model) -> int:
    """What a saved model takes besides its weights, and with no types for its inner tensors."""
    outline = model.clone()
    forget_inner_types(outline)
    for graph in outline.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
                value.const_value = ir.tensor(np.zeros((0, 1 << 20, 1 << 20), "f"), name=value.name)
    return int(ir.to_proto(outline).ByteSize())


def model_files(path: Path) -> list[Path]:
    """The model file and the data files that it needs."""
    return [path, *external_files(load_model(path))]


def hash_model(path: Path) -> str:
    """The file's SHA-256, or with external data a hash over all its files."""
    hashes = [hash_file(file) for file in model_files(path)]
    return hashes[0] if len(hashes) == 1 else hash_json(hashes)


def check_destination(
    path: Path, source: Path | None, overwrite: bool, companions: Sequence[Path] = ()
) -> None:
    """Before any work is spent on a model that could not be written there."""
    if path.suffix != ".onnx" or path.is_dir():
        raise InputError(f"{path} is no name for a model file.\nGive one that ends in .onnx.")
    taken = [file for file in (path, path.with_name(f"{path.name}.data")) if file.exists()]
    if (
        taken
        and source
        and source.is_file()
        and any(a.samefile(b) for a in taken for b in model_files(source))
    ):
        raise InputError(
            f"{path} is the float model, which is never written to.\nChoose another name."
        )
    for file in (path, *companions):
        if file.exists() and not overwrite:
            raise ExistsError(
                f"{file} exists.\nChoose another name, or pass force_overwrite=True (--force)."
            )


def _parse(path: Path) -> ir.Model:
    with path.open("rb") as file:
        start = file.read(32)
    for magic, cure in FOREIGN_STARTS.items():
        if start.startswith(magic):
            raise InputError(f"{path} is not an ONNX model.\n{cure}")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is not an ONNX model, or is damaged: {brief(error)}\n"
            "Export or download the model again."
        ) from error
    return _convert(proto, str(path))


def _convert(proto: onnx.ModelProto, label: str) -> ir.Model:
    unzip_maps(proto, label)
    try:
        densify(proto)
        model = ir.from_proto(proto)
    except (ir.serde.SerdeError, TypeError, ValueError) as error:
        raise InputError(
            f"{label} is not a graph that can be read: {brief(error.__cause__ or error)}\n"
            "Export the model again, and check it with onnx.checker."
        ) from error
    # The standard domain has two names, and onnx-ir settles on the empty one for nodes only.
    for opsets in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        if "ai.onnx" in opsets:
            opsets.setdefault("", opsets.pop("ai.onnx"))
    return model


def _attach_external_data(model: ir.Model, path: Path) -> None:
    """Check where each external tensor lies, and point it at that file."""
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
    """Where a link to a data file may lead: beside the model, or to Hugging Face's blobs."""
    folder = path.parent.resolve()
    repositories = [above.parent for above in folder.parents if above.name == "snapshots"]
    # Each repository in that cache has a store of blobs, and they all share another.
    stores = [place / "blobs" for own in repositories for place in (own, own.parent)]
    return [folder, path.resolve().parent, *stores]


def _checked_data_file(tensor: ir.ExternalTensor, path: Path, folders: list[Path]) -> Path:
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
