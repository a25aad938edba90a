"""Explain each of the solver's choices by the time and the error that it adds or saves."""

from collections import ChainMap
from collections.abc import Iterator

from ptqflow.core.plan import Assignment, Decision, Precision
from ptqflow.quantizer.costs.solver import Cost, Solution

WORDING: dict[Precision, str] = {
    "integer": "static",
    "integer16": "16 bits",
    "dynamic": "dynamic",
    "weights": "weights only",
    "weights16": "16-bit weights",
    "float": "float",
}


def explained_decisions(solution: Solution) -> Assignment:
    """Give reasons such as "0.21% more time and 1.40 dB less error than static"."""
    problem, choice, decisions = solution.problem, dict(solution.choice), Assignment()
    for region in _regions(solution):
        rival = _rival(solution, region)
        chosen, other = {name: choice[name] for name in region}, dict.fromkeys(region, rival)
        change = problem.cost_of(chosen, choice) - problem.cost_of(other, ChainMap(other, choice))
        time = 100 * change.time / solution.cost.time
        error_db = Cost(noise=solution.cost.noise - change.noise).sqnr_db - solution.cost.sqnr_db
        together = f"with {len(region) - 1} neighbouring node(s), " if len(region) > 1 else ""
        reason = (
            f"{together}{abs(time):.2f}% {_direction(time)} time and {abs(error_db):.2f} dB "
            f"{_direction(error_db)} error than {WORDING[rival]}"
        )
        if rival == "float" and region[0] in problem.layers and time > 0 and error_db > 0:
            reason += ", but a smaller file"
        decisions |= {name: Decision(choice[name], reason) for name in region}
    return decisions


def _direction(change: float) -> str:
    return "more" if change > 0 else "less"


def _rival(solution: Solution, region: list[str]) -> Precision:
    """Return the precision that the reason compares with: "static" in "... than static"."""
    legal = list(solution.problem.options[region[0]])  # The preferred precision is first.
    if len(region) > 1:
        return "integer"
    if solution.choice[region[0]] != legal[0]:
        return legal[0]
    return "integer16" if "integer16" in legal else legal[-1]


def _regions(solution: Solution) -> Iterator[list[str]]:
    """Group adjacent nodes that could be 8-bit but are not, as they share conversion costs."""
    problem = solution.problem

    def avoids_8_bits(name: str) -> bool:
        is_8_bit = solution.choice[name] in ("integer", "dynamic")
        return not is_8_bit and "integer" in problem.options[name]

    visited = {name for name, legal in problem.options.items() if len(legal) == 1}
    for start in problem.options:
        if start in visited:
            continue
        region = [start]
        visited.add(start)
        for name in region if avoids_8_bits(start) else ():
            for conversion in problem.conversions_of(name):
                for neighbour in (*conversion.integer, *conversion.other):
                    if neighbour not in visited and avoids_8_bits(neighbour):
                        visited.add(neighbour)
                        region.append(neighbour)
        yield region
