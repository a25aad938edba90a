"""Start integer arithmetic later, where the first Convs are too thin to gain from it.

An integer kernel saves on each multiplication, and pays for each output: to round it, and for a
SiLU to run two kernels where float has one. A Conv whose input is still float stays float,
for up to half of the model's time,

1. if it is thin, under a SiLU, and behind other float Convs; or
2. if the model is thin as a whole.
"""

from ptqflow.graph.layer import Layer
from ptqflow.graph.patterns import pattern_reading
from ptqflow.planning.costs import NEGLIGIBLE, Costs
from ptqflow.planning.noise import convs_behind
from ptqflow.planning.plan import Decision, Placement

# Multiplications for each output.
THIN_FAN_IN, THIN_UNDER_SILU = 32, 64
SMALLEST_MODEL = 8 * NEGLIGIBLE


def spare_thin_layers(layers: list[Layer], placement: Placement, costs: Costs) -> Placement:
    total = sum(map(costs.in_float, layers))
    outputs = sum(costs.size(layer.output) for layer in layers)
    all_thin = SMALLEST_MODEL < total < THIN_FAN_IN * outputs
    floats = {name for name, decision in placement.items() if decision.precision == "float"}
    if not floats and not all_thin:
        return {}
    spared, room = {}, total / 2
    for layer in layers:
        is_thin = layer.is_conv and (all_thin or layer.fan_in <= THIN_UNDER_SILU)
        if placement[layer.name].precision != "integer" or not is_thin:
            continue
        makers = {maker.name for maker in convs_behind(layer.input)}
        under_silu = (match := pattern_reading(layer.output)) and match.name == "SiLU"
        if makers <= floats and (all_thin or (makers and under_silu)):
            room -= costs.in_float(layer)
            if room < 0:
                break
            floats.add(layer.name)
            spared[layer.name] = Decision("float", "too thin to gain from integers")
    return spared
