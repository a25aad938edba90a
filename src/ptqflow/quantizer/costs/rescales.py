"""Estimate the cost and gain of rescales that add nodes. Calibration only proposes those.

A rescale divides a tensor's large channels or tokens, and undoes that later, as SmoothQuant does.
A gate is the Sigmoid or HardSigmoid in x * gate(x).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ptqflow.backends.operators import fused_patterns
from ptqflow.backends.target import Target
from ptqflow.calibration.rescaling.choose import Proposal
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import STATIC
from ptqflow.core.time_table import TimeTable
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.quantizer.costs.estimate import CostModel, Rescaled
from ptqflow.quantizer.costs.solver import Conversion, Cost, Problem, Solution
from ptqflow.transforms.channel_groups import ChannelGroup, find_groups
from ptqflow.transforms.rescale import EXCITATION, PER_TOKEN, Rescale

# Each rescale's `Cost.penalty` in a model under 0.2 ms, where the added time hardly counts.
TINY_RESCALE_PENALTY = 0.005
# Before GPTQ's 4-bit weights, smoothing's factors are raised to this power. That turns the usual
# exponents of 0.5 to 0.75 into about 0.2. Exponents up to 0.3 cost nothing there, and 0.5 a fifth.
SMOOTHING_KEPT_AT_4_BITS = 1 / 3


@dataclass(frozen=True, eq=False)
class RescaleOffer:
    proposal: Proposal
    # The layers that read the rescaled tensor.
    consumers: tuple[str, ...]
    # The nodes that round less with the rescale.
    helped: tuple[str, ...]
    effects: Rescaled
    # `cost.noise` is negative, since a rescale removes noise.
    cost: Cost
    gate: ir.Node | None
    # For a rescale through a gate: its group, if the target can merge the added Mul into a kernel.
    merging: ChannelGroup | None

    def serves(self, solution: Solution) -> bool:
        """A rescale is of use only if one of the nodes that it helps computes in integers."""
        return any(solution.choice.get(name) in (*STATIC, "dynamic") for name in self.helped)

    def is_free(self, solution: Solution) -> bool:
        """Whether the Mul before the gate needs no kernel (see `backends/ort/kernels.py`)."""
        if (group := self.merging) is None:
            return False

        def any_integer(nodes: Iterable[ir.Node]) -> bool:
            return any(solution.choice.get(edit.name(node)) == "integer" for node in nodes)

        is_hard = edit.kind(group.gate) == "HardSigmoid"
        return any_integer(group.producers) and (
            is_hard or not any_integer(group.gated.consumers())
        )


def rescale_offers(
    calibration: Calibration, costs: CostModel, target: Target, table: TimeTable, is_tiny: bool
) -> list[RescaleOffer]:
    graph, penalty = calibration.model.graph, TINY_RESCALE_PENALTY if is_tiny else 0.0
    groups = {tuple(map(edit.name, group.consumers)): group for group in find_groups(graph)}
    fused = {node for match in fused_patterns(graph, target.operators) for node in match.nodes}
    # Only the Q/DQ format with uint8 activations has a DQ that can take a scale for each channel.
    options = costs.weights.settings.general
    is_uint8 = target.activation_scheme(options, "integer").dtype == "uint8"
    merges = target.capabilities.merges_gate_factors and options.format == "qdq" and is_uint8
    offers = []
    for proposal in calibration.proposals:
        consumers = tuple(proposal.entries[0]["layers"])
        adds_float_nodes = proposal.entries[0]["technique"] == PER_TOKEN
        if proposal.for_per_tensor_weights or (
            adds_float_nodes and not target.capabilities.runs_float_nodes
        ):
            continue
        group = groups[consumers]
        is_apart = proposal.entries[-1]["technique"] == EXCITATION
        if is_apart and not target.capabilities.has_exact_factors:
            continue
        if group.gate in fused:
            continue  # A Mul in front of the gate would break up the fused activation kernel.
        time = sum(_time(group, entry, costs, table) for entry in proposal.entries)
        # `problem_with` charges the time of a gate's Mul, which does not depend on one layer only.
        per_layer = Cost((group.gate is None) * time / len(consumers), 0, penalty / len(consumers))
        effects = dict.fromkeys(consumers, (proposal.gain, per_layer))
        noise = sum(map(costs.input_and_weight_noise, group.consumers))
        helped, merging = consumers, None
        if group.gate is not None:
            producer, x, y = group.producers[0], edit.operand(group.gate), group.gated
            helped += (edit.name(producer),)
            if group.excited and not is_apart:
                # The factors suit y. They do little for the consumers, whose inputs are weighed.
                helped = tuple(edit.name(n) for n in y.consumers() if edit.kind(n) == "Mul")
                effects, noise = {edit.name(producer): (1.0, Cost(penalty=penalty))}, 0.0
            noise += costs.rounding_noise(y) if group.excited else 0
            # The rescale reduces the noise of both x and x * gate(x).
            effects |= dict.fromkeys(map(edit.name, (x, y)), (proposal.gain, Cost()))
            noise += costs.rounding_noise(x) if costs.quantizers[producer].outputs else 0
            merging = group if merges else None
        elif is_apart and group.excited:
            effects[edit.name(group.excited)] = proposal.gain, Cost()
            noise += costs.rounding_noise(group.excited)
        cost = Cost(time, noise * (1 / proposal.gain - 1), penalty)
        offers.append(RescaleOffer(proposal, consumers, helped, effects, cost, group.gate, merging))
    return offers


def worthwhile(offers: list[RescaleOffer], rates: Cost) -> tuple[RescaleOffer, ...]:
    """For each group of layers, take the offer that lowers the weighted cost most, if any does."""
    best: dict[tuple[str, ...], RescaleOffer] = {}
    for offer in offers:
        rival = best.get(offer.consumers)
        if offer.cost.weighted(rates) < (rival.cost.weighted(rates) if rival else 0):
            best[offer.consumers] = offer
    return tuple(best.values())


def chosen_for(
    solution: Solution, offers: list[RescaleOffer], assumed: tuple[RescaleOffer, ...]
) -> tuple[RescaleOffer, ...]:
    """Keep the rescales that `solution` assumes and uses, and add those that cost it nothing."""
    chosen = []
    for offer in (offer for offer in offers if offer.serves(solution)):
        if offer.is_free(solution):
            effects = {name: (gain, Cost()) for name, (gain, _) in offer.effects.items()}
            chosen.append(replace(offer, effects=effects))
        elif offer in assumed:
            chosen.append(offer)
    return tuple(chosen)


def effects_of(offers: Iterable[RescaleOffer]) -> Rescaled:
    return {name: effect for offer in offers for name, effect in offer.effects.items()}


def problem_with(costs: CostModel, offers: Sequence[RescaleOffer], penalty: float = 0.0) -> Problem:
    """Build the solver's problem with these rescales. `penalty` is that of `CostModel.problem`."""
    problem = costs.problem(effects_of(offers), penalty)

    def variables(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if "integer" in problem.options.get(name, ()))

    def add(time: float, if_integer: Iterable[str], unless: Iterable[str] = ()) -> None:
        problem.conversions.append(Conversion(Cost(time), variables(if_integer), variables(unless)))

    for offer in offers:
        if offer.gate is None:
            continue
        # The Mul before a gate is there if any of the nodes that it helps is integer.
        integer, floating = (costs.timing.gate_scaling(offer.gate, x) for x in (True, False))
        if offer.merging is None:
            add(integer, offer.helped)
            add(max(floating - integer, 0), offer.helped, unless=[edit.name(offer.gate)])
            continue
        # After an integer producer, it needs a kernel only before an integer Sigmoid.
        add(floating, offer.helped, unless=map(edit.name, offer.merging.producers))
        if offer.gate.op_type == "Sigmoid":
            add(integer, [edit.name(offer.gate)])
    return problem


def _time(group: ChannelGroup, entry: Rescale, costs: CostModel, table: TimeTable) -> float:
    inputs = costs.size(group.tensors[0])
    if entry["technique"] == EXCITATION:
        return table.kernel
    if group.folds:
        return 0.0
    if group.gate is not None:
        return costs.timing.gate_scaling(group.gate, is_integer=True)
    if entry["technique"] != PER_TOKEN:
        is_by_row = Layer.required(group.consumers[0]).channel_axis == -1
        span = group.channels if is_by_row else inputs / group.channels
        return costs.timing.broadcast(inputs, span, is_integer=False)
    # Per-token scaling adds one or two reductions, each with a small Mul, then a small Max and a
    # Div. After each layer come a Mul, and an Add for the unfused bias.
    reductions = 1 if entry.get("positive_peaks") else 2
    layers = list(map(Layer.required, group.consumers))
    outputs = sum(costs.size(layer.output) * (1 + bool(layer.bias_add)) for layer in layers)
    passes = reductions * inputs * table.copy_float + (inputs + outputs) * table.arithmetic_float
    return 2 * (reductions + 1 + len(layers)) * table.kernel + passes


def weakened_smoothing(calibration: Calibration, options: QuantizeOptions) -> list[Rescale]:
    """Return rescales that undo most of the smoothing, if the weights get 4 bits and GPTQ.

    Calibration smooths for 8-bit inputs, and makes the weights uneven in return. With 4 bits the
    weights' error is the larger one, and GPTQ protects the large inputs' weights anyway.
    """
    has_4_bits = options.has_narrow_weights or options.budget_mb
    has_gptq = options.rounding == "compensated" and options.effort != "fast"
    if not (has_4_bits and has_gptq) or calibration.rescaling.smooth != "auto":
        return []
    power, about = SMOOTHING_KEPT_AT_4_BITS - 1, {"rule": "weakened", "predicted_gain_db": 0.0}
    return [
        entry | about | {"factors": [factor**power for factor in entry["factors"]]}
        for entry in calibration.rescales
        if entry["technique"] == "smooth"
    ]
