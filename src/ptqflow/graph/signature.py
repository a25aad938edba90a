"""What a model takes and gives."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ptqflow.base.errors import InputError


@dataclass(frozen=True)
class Port:
    """An input or output. A free dimension is its name or "?"; an unknown rank is None."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(isinstance(w, str) or w == g for w, g in zip(self.shape, shape, strict=True))
        )

    def __str__(self) -> str:
        return f'"{self.name}" ({describe(self.shape, self.dtype)})'


def describe(shape: tuple[int | str, ...] | None, dtype: object) -> str:
    size = "any shape" if shape is None else "x".join(map(str, shape)) or "scalar"
    return f"{size} {dtype}"


def inputs_of(model: ir.Model) -> list[Port]:
    ports = [_port(value) for value in model.graph.inputs if not value.is_initializer()]
    for port in ports:
        if port.dtype == "object":
            raise InputError(
                f"Input {port.name} takes text or a sequence, and only numbers can be calibrated.\n"
                "Export the model without its tokenizer or other preprocessing."
            )
    return ports


def outputs_of(model: ir.Model) -> list[Port]:
    return [_port(value) for value in model.graph.outputs]


def _port(value: ir.Value) -> Port:
    dtype = value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else np.dtype(object)
    shape = None if value.shape is None else tuple(map(_dimension, value.shape))
    return Port(str(value.name), dtype.name, shape)


def _dimension(size: int | ir.SymbolicDim) -> int | str:
    if isinstance(size, int):
        return size if size > 0 else "?"  # Paddle writes -1 for a free size.
    return str(size.value or "?")
