"""Cost the rescales that calibration only proposed."""

from typing import NamedTuple

from ptqflow.backends.operators import fused_patterns
from ptqflow.backends.target import Target
from ptqflow.calibration.rescaling.proposals import Proposal
from ptqflow.calibration.result import Calibration
from ptqflow.core.plan import STATIC
from ptqflow.core.time_table import TimeTable
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.quantizer.costs.estimate import CostModel, Rescaled
from ptqflow.quantizer.costs.solver import Cost, Solution
from ptqflow.transforms.channel_groups import ChannelGroup, find_groups
from ptqflow.transforms.rescale import PER_TOKEN


class Candidate(NamedTuple):
    proposal: Proposal
    consumers: tuple[str, ...]
    effects: Rescaled
    # Its noise is what the rescale removes, and so is negative.
    cost: Cost

    def serves(self, solution: Solution) -> bool:
        return any(solution.choice[name] in (*STATIC, "dynamic") for name in self.consumers)


def candidates(
    calibration: Calibration, costs: CostModel, target: Target, table: TimeTable, penalty: float
) -> list[Candidate]:
    """`penalty` is for adding nodes at all."""
    groups = {tuple(map(edit.name, g.consumers)): g for g in find_groups(calibration.model.graph)}
    # A Mul in front of its gate would break such a kernel up.
    fused = {
        node for m in fused_patterns(calibration.model.graph, target.operators) for node in m.nodes
    }
    found = []
    for proposal in calibration.proposals:
        consumers = tuple(proposal.entries[0]["layers"])
        adds_floats = proposal.entries[0]["technique"] == PER_TOKEN
        if proposal.for_per_tensor_weights or (
            adds_floats and not target.capabilities.runs_float_nodes
        ):
            continue
        group = groups[consumers]
        if group.gate in fused:
            continue
        time = sum(_time(group, entry["technique"], costs, table) for entry in proposal.entries)
        share = Cost(time / len(consumers), penalty=penalty / len(consumers))
        effects = dict.fromkeys(consumers, (proposal.gain, share))
        noise = sum(map(costs.input_and_weight_noise, group.consumers))
        if group.gate is not None:
            # The gate's own input and result keep their noise: it reads x as it was.
            x, product = edit.operand(group.gate), group.tensors[0]
            effects |= dict.fromkeys(map(edit.name, (x, product)), (proposal.gain, Cost()))
            noise += costs.rounding_noise(x) if costs.quantizers[group.producers[0]].outputs else 0
        cost = Cost(time, noise * (1 / proposal.gain - 1), penalty)
        found.append(Candidate(proposal, consumers, effects, cost))
    return found


def paying(offered: list[Candidate], rates: Cost) -> list[Candidate]:
    """For each group of layers, the candidate that is worth most, if any is worth its time."""

    def worth(candidate: Candidate) -> float:
        return -candidate.cost.weighted(rates)

    best: dict[tuple[str, ...], Candidate] = {}
    for candidate in offered:
        rival = best.get(candidate.consumers)
        if worth(candidate) > (worth(rival) if rival else 0):
            best[candidate.consumers] = candidate
    return list(best.values())


def _time(group: ChannelGroup, technique: str, costs: CostModel, table: TimeTable) -> float:
    inputs = costs.size(group.tensors[0])
    if group.gate is not None:
        return table.kernel + inputs * table.arithmetic_integer
    if technique != PER_TOKEN:
        return table.kernel + inputs * table.arithmetic_float
    # Upstream two reductions and a Div. Downstream a Mul, and the bias that the kernel gave up.
    layers = list(map(Layer.required, group.consumers))
    outputs = sum(costs.size(layer.output) * (1 + bool(layer.bias_add)) for layer in layers)
    passes = 2 * inputs * table.copy_float + (inputs + outputs) * table.arithmetic_float
    return (6 + 2 * len(layers)) * table.kernel + passes
