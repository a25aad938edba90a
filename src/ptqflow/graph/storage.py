"""Keep a model's tensors in memory, in its external data files, or in a temporary file."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.utils.errors import InputError
from ptqflow.utils.spool import Spool

# A new tensor goes to disk if the model exceeds MAX_IN_MEMORY_BYTES and the tensor has at least
# MIN_MAPPED_BYTES. That saves memory but costs time, since every read maps the tensor again.
MAX_IN_MEMORY_BYTES = 200_000_000
MIN_MAPPED_BYTES = 250_000


class MappedTensor(ir.ExternalTensor):
    """An external tensor that is memory-mapped only while its array is in use.

    onnx-ir's class keeps its map open, so every page that was ever read counts as used memory.
    """

    def numpy(self) -> np.ndarray:
        dtype, shape = self.dtype.numpy().newbyteorder("<"), self.shape.numpy()
        return np.asarray(np.memmap(self.path, dtype, "r", self.offset or 0, shape))

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return self.numpy().tobytes()


class TensorStore:
    """Makes the tensors for new constants. For a large model, it keeps the big ones on disk."""

    def __init__(self, graph: ir.Graph) -> None:
        tensors = (value.const_value for value in graph.initializers.values())
        size = sum(t.nbytes for t in tensors if t is not None and t.dtype != ir.DataType.STRING)
        self._is_large = size > MAX_IN_MEMORY_BYTES
        self._spool: Spool | None = None

    def tensor(self, array: np.ndarray, name: str | None) -> ir.TensorProtocol:
        if array.dtype.kind not in "fiu":
            return ir.tensor(array, name=name)
        # ir.tensor() would take ten times as long, since it inspects its argument.
        tensor = ir.Tensor(array, name=name)
        if not (self._is_large and _is_mappable(tensor)):
            return tensor
        if self._spool is None:
            self._spool = Spool()
        spool, slot = self._spool, self._spool.append(array)
        return ir.LazyTensor(
            lambda: ir.tensor(spool.map(slot)), tensor.dtype, tensor.shape, cache=False, name=name
        )


def _is_mappable(tensor: ir.TensorProtocol) -> bool:
    has_whole_bytes = tensor.dtype != ir.DataType.STRING and tensor.dtype.bitwidth >= 8
    return has_whole_bytes and tensor.nbytes >= MIN_MAPPED_BYTES


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """Yield the main graph, the subgraphs, and the graphs of the model's functions."""
    yield from model.graphs()
    for function in model.functions.values():
        yield from (function.graph, *function.subgraphs())


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Yield the numeric initializers, and the tensors in nodes' attributes."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
                yield value.const_value
        for node in graph:
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.as_tensor()


def external_files(model: ir.Model) -> list[Path]:
    return sorted({Path(t.path) for t in stored_tensors(model) if isinstance(t, ir.ExternalTensor)})


def attach_external_data(model: ir.Model, path: Path) -> None:
    folders = _data_folders(path)

    def attached(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        # Use a full path and no base_dir, since onnx-ir refuses a symlink to outside base_dir.
        file = _checked_data_file(tensor, path, folders)
        tensor_class = MappedTensor if _is_mappable(tensor) else ir.ExternalTensor
        location = os.fspath(file), tensor.offset, tensor.length, tensor.dtype
        return tensor_class(*location, shape=tensor.shape, name=tensor.name)

    inner = (node for function in model.functions.values() for node in function.all_nodes())
    if any(isinstance(a.value, ir.ExternalTensor) for n in inner for a in n.attributes.values()):
        # Inline the functions, since onnx-ir neither loads nor saves external data inside them.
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
    """The folders allowed to hold external data: the model's own, and Hugging Face's cache."""
    folder = path.parent.resolve()
    repositories = [above.parent for above in folder.parents if above.name == "snapshots"]
    # That cache has a folder of blobs in each repository, and one that all repositories share.
    stores = [parent / "blobs" for repo in repositories for parent in (repo, repo.parent)]
    return [folder, path.resolve().parent, *stores]


def _checked_data_file(tensor: ir.ExternalTensor, path: Path, folders: list[Path]) -> Path:
    """Return the data file's path. A model is untrusted, so refuse a file outside `folders`."""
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
        raise InputError(f"{real} is a hard link, which ONNX refuses.\nReplace it with a copy.")
    return data
