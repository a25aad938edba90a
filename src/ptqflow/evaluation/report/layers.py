"""Measure the SQNR after each layer, and make histograms of the worst layers' activations."""

from dataclasses import dataclass

import numpy as np

from ptqflow.calibration.result import Calibration
from ptqflow.calibration.tensor_use import use_of
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Samples
from ptqflow.evaluation.fidelity import Fidelity
from ptqflow.evaluation.tensors import Pair, activation_pairs, result_of
from ptqflow.graph import edit
from ptqflow.graph.layer import layers_of
from ptqflow.runtime.observe import accumulate

# Reading every layer's output from both models is slow, so only this many batches are run.
MAX_SAMPLES = 8
# The page has room for this many histograms, with this many bars each.
WORST_LAYERS, BARS = 4, 96


@dataclass(frozen=True)
class LayerRow:
    name: str
    precision: str
    sqnr_db: float


@dataclass(frozen=True)
class Distribution:
    """The histogram of a layer's activation on the calibration data."""

    layer: LayerRow
    # "output", or "input" if the layer's output is not quantized.
    side: str
    histogram_range: tuple[float, float]
    quantization_range: tuple[float, float]
    counts: list[float]
    clipped_percent: float


def measure_layers(calibration: Calibration, plan: Plan, samples: Samples) -> list[LayerRow]:
    """Measure each layer's SQNR, which includes the error of all layers upstream.

    Outputs are compared after the activation function, since a quantization range deliberately
    clips the values that this function flattens.
    """
    activation_of = {
        layer.name: use_of(result_of(layer.node), calibration.statistics).response
        for layer in layers_of(calibration.model.graph)
    }
    if not (names := list(activation_of)):
        return []

    def fidelity(name: str, pair: Pair) -> Fidelity:
        activation = activation_of[name]
        return Fidelity.of(activation(pair.original), activation(pair.quantized), rows=1)

    runs = activation_pairs(calibration.model, plan, set(names), samples.at_most(MAX_SAMPLES))
    totals = accumulate({name: fidelity(name, pair) for name, pair in run.items()} for run in runs)
    return [LayerRow(n, plan.assignment[n].precision, totals[n].sqnr_db) for n in names]


def worst_distributions(
    calibration: Calibration, plan: Plan, rows: list[LayerRow]
) -> list[Distribution]:
    layers = {layer.name: layer for layer in layers_of(calibration.model.graph)}
    static = (row for row in rows if row.precision == "integer")
    distributions = []
    for row in sorted(static, key=lambda row: row.sqnr_db)[:WORST_LAYERS]:
        layer = layers[row.name]
        side, name = "output", edit.name(result_of(layer.node))
        if name not in plan.tensor_qparams:
            side, name = "input", edit.name(layer.input)
        statistics, qparams = calibration.statistics[name], plan.tensor_qparams[name]
        low, high = map(float, qparams.dequantize(np.array(qparams.scheme.limits)))
        span = min(statistics.minimum, low), max(statistics.maximum, high)
        values, counts = statistics.occupied()
        is_clipped = (values < low - qparams.scale / 2) | (values > high + qparams.scale / 2)
        percent = 100 * float(counts[is_clipped].sum()) / max(statistics.size * statistics.runs, 1)
        bars = np.histogram(values, BARS, span, weights=counts)[0].tolist()
        distributions.append(Distribution(row, side, span, (low, high), bars, percent))
    return distributions
