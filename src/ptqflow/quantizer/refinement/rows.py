"""Build X, a layer's inputs in the quantized model, with one row for each position."""

import numpy as np

from ptqflow.core.quant_params import QuantParams, dynamic_qparams
from ptqflow.graph import patches
from ptqflow.graph.layer import Layer
from ptqflow.runtime.stepper import StoredTensor
from ptqflow.utils.parallel import each, in_strips, matmul

# With fewer elements in each batch, threads would only slow each other down.
MIN_THREADED_ELEMENTS = 100_000


def input_rows(
    layer: Layer,
    tensor: StoredTensor,
    positions: list[np.ndarray],
    qparams: QuantParams | None,
    dynamic: bool,
) -> np.ndarray:
    """X as (groups, positions, inputs), fake-quantized. A batch that is not finite gives NaN."""
    ends = np.cumsum([0, *map(len, positions)])
    shape = (layer.groups, ends[-1], layer.fan_in)
    rows = np.empty(shape, np.float32)
    is_integer = qparams is not None and np.dtype(tensor.slots[0].dtype) != np.float32
    gathered = np.empty(shape, tensor.slots[0].dtype) if is_integer else rows
    padding = int(qparams.zero_point) if qparams is not None and is_integer else 0
    gather = patches.RowReader(layer, padding)

    def read(index: int) -> None:
        x, span = tensor[index], slice(ends[index], ends[index + 1])
        if not is_integer and not np.isfinite(x).all():
            rows[:, span] = np.nan
            return
        part = gather(x, positions[index])
        rounding = dynamic_qparams(x) if dynamic else qparams
        gathered[:, span] = part if is_integer or rounding is None else rounding.fake_quantize(part)

    for_all = each if rows.size > MIN_THREADED_ELEMENTS * len(positions) else map
    list(for_all(read, (n for n, chosen in enumerate(positions) if len(chosen))))
    if qparams is not None and is_integer:

        def dequantize(strip: slice) -> None:
            np.subtract(gathered[:, strip], np.float32(padding), out=rows[:, strip])
            rows[:, strip] *= qparams.scale

        in_strips(dequantize, rows.shape[1])
    return rows


def float_outputs(layer: Layer, rows: np.ndarray) -> np.ndarray:
    """Apply the float layer to these rows. Returns (groups, positions, outputs)."""
    products, bias = matmul(rows, layer.matrix().swapaxes(1, 2)), layer.bias()
    return products if bias is None else products + bias.reshape(layer.groups, 1, -1)
