"""Find the embedding tables that are also a layer's weights, as in most language models."""

import itertools

import numpy as np
import onnx_ir as ir

from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.layer import Layer, layers_of

# Tables are compared in slices, which bounds the memory for a large vocabulary.
ROWS_AT_ONCE = 1024
# The relative difference allowed between a table and a layer's weights. The weights may have been
# scaled by column, which adds float32 rounding errors.
TOLERANCE = 1e-5


def tied_layers(graph: ir.Graph) -> dict[ir.Node, Layer]:
    """Map each Gather of a tied embedding table to the layer that has the same weights."""
    tables = [constants[0] for constants in constants_of(graph).values() if constants[0].is_table]
    candidates = [x for x in layers_of(graph) if x.is_plain and not x.is_conv] if tables else []
    ties: dict[ir.Node, Layer] = {}
    for table, layer in itertools.product(tables, candidates):
        if table.node not in ties and _is_tied(table, layer):
            ties[table.node] = layer
    return ties


def column_factors(table: Constant, layer: Layer) -> np.ndarray:
    """Return the factor by which smoothing or folding has scaled each column of a tied layer."""
    rows = table.matrix().reshape(table.shape)[:ROWS_AT_ONCE]
    weights = layer.matrix()[0, :ROWS_AT_ONCE]
    peaks = np.abs(rows).argmax(0), np.arange(rows.shape[1])
    with np.errstate(all="ignore"):
        return np.where(rows[peaks] != 0, weights[peaks] / rows[peaks], np.float32(1))


def _is_tied(table: Constant, layer: Layer) -> bool:
    if (layer.channels, layer.fan_in) != table.shape:
        return False
    factors = column_factors(table, layer)
    rows, weights = table.matrix().reshape(table.shape), layer.matrix()[0]
    parts = (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(rows), ROWS_AT_ONCE))
    are_equal = (np.allclose(rows[part] * factors, weights[part], TOLERANCE, 0) for part in parts)
    return bool(np.isfinite(factors).all() and factors.all()) and all(are_equal)
