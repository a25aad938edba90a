"""Find the embedding tables that are also a layer's weights, as in most language models."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.layer import Layer, layers_of

# Tables are compared in slices, which bounds the memory for a large vocabulary.
ROWS_AT_ONCE = 1024
# This allows for the float32 rounding in the rewrites that scaled the layer.
TOLERANCE = 1e-5


def tied_layers(graph: ir.Graph) -> dict[ir.Node, Layer]:
    """Return the tied layer for each Gather that reads such a table."""
    tables = [constants[0] for constants in constants_of(graph).values() if constants[0].is_table]
    candidates = [x for x in layers_of(graph) if x.is_plain and not x.is_conv] if tables else []
    layers = {table.node: _layer_of(table, candidates) for table in tables}
    return {node: layer for node, layer in layers.items() if layer}


def column_factors(table: Constant, layer: Layer) -> np.ndarray:
    """Return the factors by which rescales and folding have multiplied the layer's columns."""
    rows, weights = (
        matrix.reshape(table.shape)[:ROWS_AT_ONCE] for matrix in (table.matrix(), layer.matrix())
    )
    peaks = np.abs(rows).argmax(0), np.arange(rows.shape[1])
    with np.errstate(all="ignore"):
        return np.where(rows[peaks] != 0, weights[peaks] / rows[peaks], np.float32(1))


def _layer_of(table: Constant, layers: Iterable[Layer]) -> Layer | None:
    same_shape = (layer for layer in layers if (layer.channels, layer.fan_in) == table.shape)
    return next((layer for layer in same_shape if _is_tied(table, layer)), None)


def _is_tied(table: Constant, layer: Layer) -> bool:
    factors = column_factors(table, layer)
    rows, weights = table.matrix().reshape(table.shape), layer.matrix()[0]
    parts = (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(rows), ROWS_AT_ONCE))
    return bool(np.isfinite(factors).all() and factors.all()) and all(
        np.allclose(rows[part] * factors, weights[part], TOLERANCE, 0) for part in parts
    )
