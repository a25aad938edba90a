"""Give each of the solver's choices its cost in time and in dB."""

import math
from collections import ChainMap
from collections.abc import Iterator

from ptqflow.core.plan import Assignment, Decision, Precision
from ptqflow.quantizer.costs.solver import Problem, Solution

RIVALS: dict[Precision, str] = {
    "integer": "static",
    "integer16": "16 bits",
    "dynamic": "dynamic",
    "weights": "weights only",
    "weights16": "16-bit weights",
    "float": "float",
}


def explained_decisions(problem: Problem, solution: Solution) -> Assignment:
    """Neighbours that left the integers together are priced together, and any other node alone."""
    decided: Assignment = {}
    choice = dict(solution.choice)
    for region in _regions(problem, solution):
        legal, own = problem.options[region[0]], solution.choice[region[0]]
        next_best = "integer16" if "integer16" in legal else list(legal)[-1]
        rival = next_best if own == next(iter(legal)) else next(iter(legal))
        before = {name: solution.choice[name] for name in region}
        after: dict[str, Precision] = {n: rival if len(region) == 1 else "integer" for n in region}
        change = problem.cost_of(before, solution.choice) - problem.cost_of(
            after, ChainMap(after, choice)
        )
        time = 100 * change.time / max(solution.cost.time, 1.0)
        noises = (max(n, 1e-20) for n in (solution.cost.noise, solution.cost.noise - change.noise))
        error = 10 * math.log10(next(noises) / next(noises))
        company = f"with {len(region) - 1} neighbouring node(s), " if len(region) > 1 else ""
        reason = (
            f"{company}{abs(time):.2f}% {_sense(time)} time and {abs(error):.2f} dB "
            f"{_sense(error)} error than {RIVALS[after[region[0]]]}"
        )
        decided |= {name: Decision(solution.choice[name], reason) for name in region}
    return decided


def _sense(change: float) -> str:
    return "more" if change > 0 else "less"


def _regions(problem: Problem, solution: Solution) -> Iterator[list[str]]:
    def has_left(name: str) -> bool:
        is_slower = solution.choice[name] in ("float", "weights", "weights16", "integer16")
        return is_slower and "integer" in problem.options[name]

    seen = {name for name, legal in problem.options.items() if len(legal) == 1}
    for start in problem.options:
        if start in seen:
            continue
        region = [start]
        seen.add(start)
        for name in region if has_left(start) else ():
            for conversion in problem.conversions_of(name):
                for other in (*conversion.integer, *conversion.other):
                    if other not in seen and has_left(other):
                        seen.add(other)
                        region.append(other)
        yield region
