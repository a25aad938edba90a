"""The names, types and shapes of a model's inputs and outputs."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir as ir

from ptqflow.utils.errors import InputError

Role = Literal["", "pinned", "optional", "state", "mask", "positions", "cache", "branch"]


@dataclass(frozen=True)
class Port:
    """A model input or output."""

    name: str
    dtype: str
    # A dynamic dimension is its name, such as "batch", or "?". None means that the rank is unknown.
    shape: tuple[int | str, ...] | None
    # The user's data may leave out an input that has a role. See `feeding.py`.
    role: Role = ""
    # For a state or a cache, the name of the output that gives its next value.
    source: str = ""
    # The fixed value of a pinned input.
    value: np.ndarray | None = field(default=None, compare=False)

    @property
    def is_fixed(self) -> bool:
        """Whether every dimension but the batch has a fixed size."""
        return self.shape is not None and all(isinstance(size, int) for size in self.shape[1:])

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        sizes_fit = all(isinstance(declared, str) or declared == size for declared, size in pairs)
        return len(shape) == len(self.shape) and sizes_fit

    def __str__(self) -> str:
        return f'"{self.name}" ({describe(self.shape, self.dtype)})'


def describe(shape: tuple[int | str, ...] | None, dtype: object) -> str:
    size = "any shape" if shape is None else "x".join(map(str, shape)) or "scalar"
    return f"{size} {dtype}"


def inputs_of(model: ir.Model) -> list[Port]:
    ports = [port_of(value) for value in model.graph.inputs if not value.is_initializer()]
    for port in ports:
        if port.dtype == "object":
            raise InputError(
                f"Input {port.name} takes a sequence or a map, and only arrays can be fed.\n"
                "Export the model without its preprocessing."
            )
    return ports


def outputs_of(model: ir.Model) -> list[Port]:
    return [port_of(value) for value in model.graph.outputs]


def port_of(value: ir.Value) -> Port:
    dtype = value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else np.dtype(object)
    if value.type == ir.TensorType(ir.DataType.STRING):
        dtype = np.dtype(str)
    shape = None if value.shape is None else tuple(map(_dimension, value.shape))
    return Port(str(value.name), dtype.name, shape)


def _dimension(size: int | ir.SymbolicDim) -> int | str:
    if isinstance(size, int):
        return size if size > 0 else "?"  # Paddle writes -1 for a dynamic size.
    return str(size.value or "?")
