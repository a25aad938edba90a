"""Find the embedding tables that are also a layer's weights, as in most language models."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.layer import Layer, layers_of

ROWS_AT_ONCE = 1024
# A few float32 roundings, from the rewrites that scaled the layer.
TOLERANCE = 1e-5


def tied_layers(graph: ir.Graph) -> dict[ir.Node, Layer]:
    """By the Gather that reads the table."""
    tables = [own[0] for own in constants_of(graph).values() if own[0].is_table]
    products = [x for x in layers_of(graph) if x.is_plain and not x.is_conv] if tables else []
    found = {table.node: _layer_of(table, products) for table in tables}
    return {node: layer for node, layer in found.items() if layer}


def column_factors(table: Constant, layer: Layer) -> np.ndarray:
    """By which rescales and folded constants have multiplied the layer's copy."""
    own, other = (
        matrix.reshape(table.shape)[:ROWS_AT_ONCE] for matrix in (table.matrix(), layer.matrix())
    )
    place = np.abs(own).argmax(0), np.arange(own.shape[1])
    with np.errstate(all="ignore"):
        return np.where(own[place] != 0, other[place] / own[place], np.float32(1))


def _layer_of(table: Constant, layers: Iterable[Layer]) -> Layer | None:
    alike = (layer for layer in layers if (layer.channels, layer.fan_in) == table.shape)
    return next((layer for layer in alike if _is_tied(table, layer)), None)


def _is_tied(table: Constant, layer: Layer) -> bool:
    factors = column_factors(table, layer)
    own, other = table.matrix().reshape(table.shape), layer.matrix()[0]
    parts = (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(own), ROWS_AT_ONCE))
    return bool(np.isfinite(factors).all() and factors.all()) and all(
        np.allclose(own[part] * factors, other[part], TOLERANCE, 0) for part in parts
    )
