"""A large model's weights stay on disk, and are mapped only while someone holds the array."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.utils.spool import Spool

# A model of up to this many bytes is simply kept in memory.
MAX_IN_MEMORY_BYTES = 200_000_000
MIN_MAPPED_BYTES = 250_000


class MappedTensor(ir.ExternalTensor):
    """onnx-ir's own keeps its map, and every page that was ever read counts as memory."""

    def numpy(self) -> np.ndarray:
        dtype, shape = self.dtype.numpy().newbyteorder("<"), self.shape.numpy()
        return np.asarray(np.memmap(self.path, dtype, "r", self.offset or 0, shape))

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return self.numpy().tobytes()


def external_tensor(tensor: ir.ExternalTensor, file: Path) -> ir.ExternalTensor:
    """The same tensor in a file that the caller has checked.

    It has no base folder, since with one onnx-ir follows no link out of that folder.
    """
    kind = MappedTensor if _is_mappable(tensor) else ir.ExternalTensor
    place = os.fspath(file), tensor.offset, tensor.length, tensor.dtype
    return kind(*place, shape=tensor.shape, name=tensor.name)


class Shelf:
    """Makes the tensors for one model's new constants."""

    def __init__(self, graph: ir.Graph) -> None:
        tensors = (value.const_value for value in graph.initializers.values())
        size = sum(t.nbytes for t in tensors if t is not None and t.dtype != ir.DataType.STRING)
        self._is_large, self._spool = size > MAX_IN_MEMORY_BYTES, list[Spool]()

    def tensor(self, array: np.ndarray, name: str | None) -> ir.TensorProtocol:
        if array.dtype.kind not in "fiu":
            return ir.tensor(array, name=name)
        # ir.tensor() takes ten times as long to find out what it was given.
        tensor = ir.Tensor(array, name=name)
        if not (self._is_large and _is_mappable(tensor)):
            return tensor
        self._spool = self._spool or [Spool()]
        spool, slot = self._spool[0], self._spool[0].append(array)
        return ir.LazyTensor(
            lambda: ir.tensor(spool.map(slot)),
            tensor.dtype,
            ir.Shape(array.shape),
            cache=False,
            name=name,
        )


def _is_mappable(tensor: ir.TensorProtocol) -> bool:
    is_whole = tensor.dtype != ir.DataType.STRING and tensor.dtype.bitwidth >= 8
    return is_whole and tensor.nbytes >= MIN_MAPPED_BYTES


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield from (function.graph, *function.subgraphs())


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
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
