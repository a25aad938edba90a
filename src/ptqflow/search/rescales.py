"""Price the rescales that calibration only proposed."""

from typing import NamedTuple

from ptqflow.calibration.result import Calibration
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.numerics.times import TimeTable
from ptqflow.planning.prices import Prices, Rescaled
from ptqflow.planning.solver import Solution
from ptqflow.planning.target import Target
from ptqflow.rescaling.channels import ChannelGroup, find_groups
from ptqflow.rescaling.proposals import Proposal
from ptqflow.rescaling.v1.rewrite import LEVELLING


class Candidate(NamedTuple):
    proposal: Proposal
    readers: tuple[str, ...]
    effects: Rescaled
    # In nanoseconds, and as a share of the outputs' power.
    time: float
    removed_noise: float

    def serves(self, solution: Solution) -> bool:
        return any(solution.choice[name] in ("integer", "dynamic") for name in self.readers)


def candidates(
    calibration: Calibration, prices: Prices, target: Target, table: TimeTable
) -> list[Candidate]:
    groups = {tuple(map(edit.name, g.readers)): g for g in find_groups(calibration.model.graph)}
    found = []
    for proposal in calibration.proposals:
        readers = tuple(proposal.entries[0]["layers"])
        levels = proposal.entries[0]["technique"] == LEVELLING
        if proposal.for_per_tensor_weights or (levels and not target.runs_float_nodes):
            continue
        group = groups[readers]
        time = sum(_time(group, entry["technique"], prices, table) for entry in proposal.entries)
        effects = dict.fromkeys(readers, (proposal.gain, time / len(readers)))
        noise = sum(map(prices.input_and_weight_noise, group.readers))
        if group.gate is not None:
            # The gate's own input and result keep their noise: it reads x as it was.
            x, product = edit.operand(group.gate), group.tensors[0]
            effects |= dict.fromkeys(map(edit.name, (x, product)), (proposal.gain, 0.0))
            noise += prices.rounding_noise(x) if target.gives_codes(group.makers[0]) else 0
        found.append(Candidate(proposal, readers, effects, time, noise * (1 - 1 / proposal.gain)))
    return found


def paying(offered: list[Candidate], time_for_noise: float) -> list[Candidate]:
    """For each group of layers, the candidate that is worth most, if any is worth its time."""

    def worth(candidate: Candidate) -> float:
        return candidate.removed_noise * time_for_noise - candidate.time

    best: dict[tuple[str, ...], Candidate] = {}
    for candidate in offered:
        rival = best.get(candidate.readers)
        if worth(candidate) > (worth(rival) if rival else 0):
            best[candidate.readers] = candidate
    return list(best.values())


def _time(group: ChannelGroup, technique: str, prices: Prices, table: TimeTable) -> float:
    inputs = prices.size(group.tensors[0])
    if group.gate is not None:
        return table.kernel + inputs * table.arithmetic_integer
    if technique != LEVELLING:
        return table.kernel + inputs * table.arithmetic_float
    # Two reductions and a Div in front. Behind, a Mul, and the bias that the kernel no longer adds.
    layers = list(map(Layer.required, group.readers))
    outputs = sum(prices.size(layer.output) * (1 + bool(layer.bias_add)) for layer in layers)
    passes = 2 * inputs * table.copy_float + (inputs + outputs) * table.arithmetic_float
    return (6 + 2 * len(layers)) * table.kernel + passes
