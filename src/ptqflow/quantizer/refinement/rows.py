"""The inputs that a layer gets in the quantized model, as rows for its matrix."""

import numpy as np

from ptqflow.core.quant_params import QuantParams, dynamic_qparams
from ptqflow.graph import patches
from ptqflow.graph.layer import Layer
from ptqflow.runtime.stepper import Column
from ptqflow.utils.parallel import each, in_strips, matmul

# Elements of one batch's rows.
THREADED_FROM = 100_000


def input_rows(
    layer: Layer,
    column: Column,
    positions: list[np.ndarray],
    qparams: QuantParams | None,
    dynamic: bool,
) -> np.ndarray:
    """(groups, positions, inputs), as the layer's kernel will see them, or NaN if it cannot."""
    ends = np.cumsum([0, *map(len, positions)])
    shape = (layer.groups, ends[-1], layer.fan_in)
    rows = np.empty(shape, np.float32)
    is_coded = qparams is not None and np.dtype(column.slots[0].dtype) != np.float32
    gathered = np.empty(shape, column.slots[0].dtype) if is_coded else rows
    padding = int(qparams.zero_point) if qparams is not None and is_coded else 0
    gather = patches.RowReader(layer, padding)

    def read(index: int) -> None:
        x, place = column[index], slice(ends[index], ends[index + 1])
        if not is_coded and not np.isfinite(x).all():
            rows[:, place] = np.nan
            return
        part, seen = gather(x, positions[index]), dynamic_qparams(x) if dynamic else qparams
        gathered[:, place] = part if is_coded or seen is None else seen.fake_quantize(part)

    # Threads only get in each other's way on small pieces.
    for_all = each if rows.size > THREADED_FROM * len(positions) else map
    list(for_all(read, (n for n, chosen in enumerate(positions) if len(chosen))))
    if qparams is not None and is_coded:

        def dequantize(strip: slice) -> None:
            np.subtract(gathered[:, strip], np.float32(padding), out=rows[:, strip])
            rows[:, strip] *= qparams.scale

        in_strips(dequantize, rows.shape[1])
    return rows


def float_results(layer: Layer, rows: np.ndarray) -> np.ndarray:
    """(groups, positions, outputs): what the float layer makes of these rows."""
    products, bias = matmul(rows, layer.matrix().swapaxes(1, 2)), layer.bias()
    return products if bias is None else products + bias.reshape(layer.groups, 1, -1)
