"""The tensors of a .tflite file. Each knows the operator that computes it, and from what."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ptqflow.core.quant_params import QuantParams

Shape = tuple[int, ...]
# The scale and zero point of a tensor. A float model's tensors have None, and so have indices.
Grid = QuantParams | None


@dataclass(eq=False)
class Tensor:
    shape: Shape
    grid: Grid
    dtype: str
    # A constant has values. A result has an operator, by the name that LiteRT's schema gives it.
    values: np.ndarray | None = None
    operator: str = ""
    inputs: Sequence["Tensor"] = ()
    options: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    # Tensors are made after their inputs, so this gives the order in which the operators can run.
    serial: int = field(default_factory=itertools.count().__next__, init=False)


def blank(shape: Sequence[int], grid: Grid) -> Tensor:
    return Tensor(tuple(map(int, shape)), grid, "int8" if grid else "float32")


def compute(
    operator: str, inputs: Sequence[Tensor], shape: Sequence[int], grid: Grid, **options: Any
) -> Tensor:
    return replace(blank(shape, grid), operator=operator, inputs=inputs, options=options)


def move(operator: str, inputs: Sequence[Tensor], shape: Sequence[int], **options: Any) -> Tensor:
    """Apply an operator whose result has the grid and the type of its first input."""
    result = compute(operator, inputs, shape, inputs[0].grid, **options)
    return replace(result, dtype=inputs[0].dtype)


def constant(array: ArrayLike, grid: Grid) -> Tensor:
    values = grid.quantize(array) if grid else np.asarray(array, np.float32)
    return replace(blank(values.shape, grid), values=values)


def integers(array: ArrayLike) -> Tensor:
    return Tensor(np.shape(array), None, "int32", np.asarray(array, np.int32))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.operator == "RESHAPE" and x.shape != tuple(shape):
        x = x.inputs[0]
    return x if x.shape == tuple(shape) else move("RESHAPE", [x, integers(shape)], shape)


def requantize(x: Tensor, grid: Grid) -> Tensor:
    if not (x.grid and grid) or (x.grid.scale, x.grid.zero_point) == (grid.scale, grid.zero_point):
        return x
    return compute("QUANTIZE", [x], x.shape, grid)


def take(x: Tensor, axis: int, positions: ArrayLike) -> Tensor:
    """Select along one axis, by a slice if possible, since NPUs seldom have GATHER."""
    indices: list[int] = np.asarray(positions).tolist()
    if indices == list(range(x.shape[axis])):
        return x

    def along(number: int, others: Sequence[int]) -> Shape:
        return (*others[:axis], number, *others[axis + 1 :])

    shape, steps = along(len(indices), x.shape), set(np.diff(indices).tolist()) or {1}
    if len(steps) > 1 or min(steps) < 1:
        return move("GATHER", [x, integers(indices)], shape, axis=axis)
    begin = along(indices[0], [0] * len(shape))
    if steps == {1}:
        return move("SLICE", [x, integers(begin), integers(shape)], shape)
    end, strides = along(indices[-1] + 1, x.shape), along(steps.pop(), [1] * len(shape))
    return move("STRIDED_SLICE", [x, *map(integers, (begin, end, strides))], shape)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return move("CONCATENATION", parts, shape, axis=axis) if len(parts) > 1 else parts[0]


def pad(x: Tensor, amounts: np.ndarray, fill: float = 0.0) -> Tensor:
    """`amounts` has a row for each axis, with the padding before and after. Below 0, it crops."""
    for axis, (before, after) in enumerate(amounts.clip(None, 0)):
        x = take(x, axis, range(-before, x.shape[axis] + after)) if before or after else x
    amounts = amounts.clip(0)
    inputs, shape = [x, integers(amounts)], x.shape + amounts.sum(1)
    if not amounts.any():
        return x
    if fill == 0 or (x.grid and x.grid.quantize(fill) == x.grid.zero_point):
        return move("PAD", inputs, shape)
    return move("PADV2", [*inputs, constant([fill], x.grid)], shape)
