"""How the error grows from layer to layer, and what the worst layers' values look like."""

from dataclasses import dataclass

import numpy as np

from ptqflow.calibration.result import Calibration
from ptqflow.calibration.tensor_use import use_of
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Samples
from ptqflow.evaluation.fidelity import Fidelity
from ptqflow.evaluation.tensors import activation_pairs, result_of
from ptqflow.graph import edit
from ptqflow.graph.layer import layers_of
from ptqflow.runtime.observe import accumulate

MAX_SAMPLES = 8
WORST_LAYERS = 4
BARS = 96


@dataclass(frozen=True)
class LayerRow:
    name: str
    precision: str
    sqnr_db: float


@dataclass(frozen=True)
class Distribution:
    layer: LayerRow
    # "output", or "input" for a layer that does not round its output.
    side: str
    span: tuple[float, float]
    chosen: tuple[float, float]
    counts: list[float]
    clipped_percent: float


def measure_layers(calibration: Calibration, plan: Plan, samples: Samples) -> list[LayerRow]:
    """Each layer's result against the float model's, with the errors of all before it.

    It is seen through its activation function, since ranges leave out what that flattens.
    """
    responses = {
        layer.name: use_of(result_of(layer.node), calibration.statistics).response
        for layer in layers_of(calibration.model.graph)
    }
    if not (names := list(responses)):
        return []
    runs = activation_pairs(calibration.model, plan, set(names), samples.at_most(MAX_SAMPLES))
    totals = accumulate(
        {n: Fidelity.of(responses[n](a), responses[n](b), 1) for n, (a, b) in run.items()}
        for run in runs
    )
    return [LayerRow(n, plan.assignment[n].precision, totals[n].sqnr_db) for n in names]


def worst_distributions(
    calibration: Calibration, plan: Plan, rows: list[LayerRow]
) -> list[Distribution]:
    layers = {layer.name: layer for layer in layers_of(calibration.model.graph)}
    static = (row for row in rows if row.precision == "integer")
    found = []
    for row in sorted(static, key=lambda row: row.sqnr_db)[:WORST_LAYERS]:
        layer = layers[row.name]
        side, name = "output", edit.name(result_of(layer.node))
        if name not in plan.tensor_qparams:
            side, name = "input", edit.name(layer.input)
        seen, qparams = calibration.statistics[name], plan.tensor_qparams[name]
        low, high = map(float, qparams.dequantize(np.array(qparams.scheme.limits)))
        span = min(seen.minimum, low), max(seen.maximum, high)
        x, count = seen.occupied()
        outside = count[(x < low - qparams.scale / 2) | (x > high + qparams.scale / 2)].sum()
        counts = np.histogram(x, BARS, span, weights=count)[0].tolist()
        share = 100 * float(outside) / max(seen.size * seen.runs, 1)
        found.append(Distribution(row, side, span, (low, high), counts, share))
    return found
