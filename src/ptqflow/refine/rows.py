"""The inputs that a layer gets in the quantized model, as rows for its matrix."""

import numpy as np

from ptqflow.base.parallel import matmul, ordered_map
from ptqflow.graph import patches
from ptqflow.graph.layer import Layer
from ptqflow.numerics.grid import Grid, dynamic_grid
from ptqflow.runtime.stepper import Column


def input_rows(
    layer: Layer, column: Column, positions: list[np.ndarray], grid: Grid | None, dynamic: bool
) -> np.ndarray:
    """(groups, positions, inputs), as the layer's kernel will see them, or NaN if it cannot."""
    ends = np.cumsum([0, *map(len, positions)])
    rows = np.empty((layer.groups, ends[-1], layer.fan_in), np.float32)

    def gather(index: int) -> None:
        x = column[index]
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            rows[:, ends[index] : ends[index + 1]] = np.nan
            return
        seen = dynamic_grid(x) if dynamic else grid
        if seen is None or x.dtype == np.float32:
            part = patches.input_rows(layer, x, positions[index], 0)
            part = part if seen is None else seen.snap(part)
        else:
            part = seen.dequantize(
                patches.input_rows(layer, x, positions[index], int(seen.zero_point))
            )
        rows[:, ends[index] : ends[index + 1]] = part

    for _ in ordered_map(gather, (n for n, chosen in enumerate(positions) if len(chosen))):
        pass
    return rows


def float_results(layer: Layer, rows: np.ndarray) -> np.ndarray:
    """(groups, positions, outputs): what the float layer makes of these rows."""
    products, bias = matmul(rows, layer.matrix().swapaxes(1, 2)), layer.bias()
    return products if bias is None else products + bias.reshape(layer.groups, 1, -1)
