"""Load and save model files."""

import copy
import math
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ptqflow.graph.hub import download_model
from ptqflow.graph.metadata import strip_stack_traces
from ptqflow.graph.shapes import forget_inner_types
from ptqflow.graph.storage import attach_external_data, external_files, stored_tensors
from ptqflow.graph.zipmap import unzip_maps, zip_maps
from ptqflow.utils.errors import ExistsError, InputError, brief
from ptqflow.utils.files import PathLike, hash_file, hash_json, scratch_beside, write_bytes

ModelSource = PathLike | onnx.ModelProto

MAX_PROTOBUF_BYTES = 2**31
# Weights over this total go to a separate data file, since a protobuf holds at most 2 GiB.
MAX_EMBEDDED_BYTES = 1_900_000_000
# The key in `graph.meta` for the size of the files that a model was loaded from.
FILE_BYTES = "ptqflow.file_bytes"
# Beside this many bytes of weights, the rest of a file hardly counts.
MANY_WEIGHT_BYTES = 16_000_000
HUB_PREFIX = "hf://"
ENCRYPTED_START = b"ptqflow-encrypted"
# The first bytes of files that users mistake for ONNX models, and the advice for each kind.
FOREIGN_STARTS = {
    ENCRYPTED_START: "It is encrypted: open it with ptqflow.load_encrypted.",
    b"PK\x03\x04": "It is a zip archive, as PyTorch and Keras write: export the model to ONNX.",
    b"\x89HDF": "It is an HDF5 file, as Keras writes: export the model to ONNX.",
    b"\x80": "It is a Python pickle, which is never loaded: export the model to ONNX.",
    b"version https://git-lfs": "It is a Git LFS pointer: run `git lfs pull`.",
}


def load_model(source: ModelSource) -> ir.Model:
    """Load a model from a file, an hf:// address or a proto. External data is read on demand.

    The exporter's stack traces are dropped here, so that no saved copy reveals private paths.
    """
    if isinstance(source, onnx.ModelProto):
        label = "The ModelProto"
        model = _to_ir(copy.deepcopy(source), label)
        if external_files(model):
            raise InputError(f"{label} lacks its external data.\nPass the model's path instead.")
        size = weight_bytes(model)
        model.graph.meta[FILE_BYTES] = size if size > MANY_WEIGHT_BYTES else source.ByteSize()
    else:
        path = locate_model(source)
        model, label = _parse(path), str(path)
        attach_external_data(model, path)
        model.graph.meta[FILE_BYTES] = sum(f.stat().st_size for f in (path, *external_files(model)))
    if not model.graph.outputs or not model.opset_imports:
        raise InputError(f"{label} holds no ONNX graph.\nExport or download the model again.")
    return strip_stack_traces(model)


def locate_model(source: PathLike) -> Path:
    """Return the model's absolute path. An hf:// address is downloaded first."""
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
    """Write the model to `path`. Weights too large for protobuf go to a second file, PATH.data."""
    if weight_bytes(model) <= MAX_EMBEDDED_BYTES:
        write_bytes(path, to_proto(model).SerializeToString())
        return
    data = path.with_name(f"{path.name}.data")
    if not data.exists():
        _save_with_data(model, path, data)
        return
    # Two files cannot be replaced atomically, so a crash could pair a model with the wrong weights.
    # So save with a randomly named data file first. If PATH.data belonged to the model that was
    # just replaced, save again under that name.
    is_replaced = _uses_data_file(path, data)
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


def _uses_data_file(path: Path, data: Path) -> bool:
    try:
        return any(map(data.samefile, model_files(path)))
    except (InputError, OSError):
        return False


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Return the proto to save, with any scikit-learn ZipMap that loading removed put back."""
    zip_maps(proto := to_array_proto(model))
    return proto


def to_array_proto(model: ir.Model) -> onnx.ModelProto:
    """Return a proto with all its weights embedded, and with arrays in place of ZipMap outputs."""
    if external_files(model):
        model = ir.external_data.load_to_model(model.clone())
    return ir.to_proto(model)


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in stored_tensors(model))


def file_bytes(model: ir.Model) -> int:
    size = weight_bytes(model)
    return size if size > MANY_WEIGHT_BYTES else int(to_proto(model).ByteSize())


def graph_bytes(model: ir.Model) -> int:
    """Estimate the size of the saved model without its weights and its inner tensors' types."""
    outline = model.clone()
    forget_inner_types(outline)
    for graph in outline.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
                # A tensor with no data. Its shape takes about as many bytes as the real shape.
                value.const_value = ir.tensor(np.zeros((0, 1 << 20, 1 << 20), "f"), name=value.name)
    return int(ir.to_proto(outline).ByteSize())


def model_files(path: Path) -> list[Path]:
    return [path, *external_files(load_model(path))]


def hash_model(path: Path) -> str:
    """Return the file's SHA-256, or with external data a hash over all the model's files."""
    hashes = [hash_file(file) for file in model_files(path)]
    return hashes[0] if len(hashes) == 1 else hash_json(hashes)


def check_destination(
    path: Path,
    source: Path | None,
    overwrite: bool,
    companions: Sequence[Path] = (),
    suffix: str = ".onnx",
) -> None:
    """Refuse an unusable output path now, and not after the model has been quantized."""
    if path.suffix != suffix or path.is_dir():
        raise InputError(f"{path} is no name for this model.\nGive one that ends in {suffix}.")
    existing = [file for file in (path, path.with_name(f"{path.name}.data")) if file.exists()]
    source_files = model_files(source) if existing and source and source.is_file() else []
    if any(file.samefile(other) for file in existing for other in source_files):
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
    return _to_ir(proto, str(path))


def _to_ir(proto: onnx.ModelProto, label: str) -> ir.Model:
    unzip_maps(proto, label)
    try:
        _densify(proto)
        model = ir.from_proto(proto)
    except (ir.serde.SerdeError, TypeError, ValueError) as error:
        raise InputError(
            f"{label} is not a graph that can be read: {brief(error.__cause__ or error)}\n"
            "Export the model again, and check it with onnx.checker."
        ) from error
    # "ai.onnx" and "" name the same domain. onnx-ir renames it in nodes, but not in opset imports.
    for opsets in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        if "ai.onnx" in opsets:
            opsets.setdefault("", opsets.pop("ai.onnx"))
    return model


def _densify(model: onnx.ModelProto) -> None:
    """Make sparse constants dense, as ONNX Runtime does on loading. onnx-ir cannot hold them."""
    graphs: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for graph in graphs:
        if isinstance(graph, onnx.GraphProto):
            dense = {sparse.values.name: _dense(sparse) for sparse in graph.sparse_initializer}
            graph.initializer.extend(dense.values())
            graph.ClearField("sparse_initializer")
            for value in (*graph.input, *graph.value_info):
                if (t := dense.get(value.name)) is not None:
                    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(t.data_type, t.dims))
        for node in graph.node:
            for entry in node.attribute:
                graphs += [entry.g] if entry.HasField("g") else entry.graphs
                if node.op_type == "Constant" and entry.name == "sparse_value":
                    entry.CopyFrom(onnx.helper.make_attribute("value", _dense(entry.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    if sparse.values.external_data or sparse.indices.external_data:
        raise ValueError(f"the sparse tensor {name} keeps its data in another file")
    values = onnx.numpy_helper.to_array(sparse.values)
    if math.prod(shape) * values.itemsize >= MAX_PROTOBUF_BYTES:
        raise ValueError(f"the sparse tensor {name} would take over 2 GiB")
    array = np.zeros(shape, values.dtype)
    if values.size:
        # ONNX allows either a flat index or a row of coordinates for each value.
        indices = onnx.numpy_helper.to_array(sparse.indices)
        layout = (array.size,) if indices.ndim == 1 else shape
        array.put(np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), layout), values)
    return onnx.numpy_helper.from_array(array, name)
