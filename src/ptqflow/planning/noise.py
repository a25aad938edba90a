"""Find the few layers that 8-bit inputs would ruin.

A Conv whose weights magnify the rounding of its input until it buries the output stays float. So
do the Convs that make that input, since an integer Conv must round.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.numerics.ranges import BYTE, choose_range
from ptqflow.planning.costs import Costs
from ptqflow.planning.plan import Decision, Placement

# Ordinary layers keep 35 dB or more.
RUINED_DB = 15.0


def spare_noisy_layers(
    layers: list[Layer], placement: Placement, statistics: Statistics
) -> Placement:
    spared: Placement = {}
    for layer in layers:
        if placement[layer.name].precision != "integer" or not layer.is_conv:
            continue
        if (sqnr := _predicted_sqnr_db(layer, statistics)) < RUINED_DB:
            spared[layer.name] = Decision(
                "float", f"rounding its input would leave it {sqnr:.0f} dB"
            )
            for maker in convs_behind(layer.input):
                spared.setdefault(
                    maker.name, Decision("float", f"{layer.name} needs its result unrounded")
                )
    costs = Costs(statistics)
    # If most of the model is spared there is no speed left to protect, only size to gain.
    if 2 * sum(costs.in_float(x) for x in layers if x.name in spared) > sum(
        map(costs.in_float, layers)
    ):
        return {name: Decision("weights", decision.reason) for name, decision in spared.items()}
    return spared


def _predicted_sqnr_db(layer: Layer, statistics: Statistics) -> float:
    fed, given = (statistics.get(edit.name(value)) for value in (layer.input, layer.output))
    if fed is None or given is None:
        return np.inf
    step = float(BYTE.fit(*choose_range(fed, "mse", BYTE)).scale)
    x, count = fed.occupied()
    rounding = count @ np.minimum(x**2, step**2 / 12) / max(fed.size * fed.runs, 1)
    noise = rounding * np.square(layer.matrix(), dtype=np.float64).sum() / layer.channels
    y, count = given.occupied()
    signal = count @ y**2 / max(given.size * given.runs, 1)
    return float(10 * np.log10(signal / noise)) if signal and noise else np.inf


def convs_behind(value: ir.Value) -> list[Layer]:
    """The nearest Convs whose results reach `value`."""
    found, seen, ahead = [], {value}, [value]
    for current in ahead:
        node = current.producer()
        if layer := Layer.of(node):
            found += [layer] if layer.is_conv else []
        elif node is not None and edit.kind(node) not in roles.MEASURING:
            fresh = [source for source in edit.activations(node) if source not in seen]
            ahead += fresh
            seen.update(fresh)
    return found
