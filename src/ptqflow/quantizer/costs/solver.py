"""Choose each node's precision so that time, error and size together cost least.

Each node is in 8-bit integers or not, and converting a tensor between the two has a cost. That is
a minimum cut problem, which a linear program solves exactly.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy

from ptqflow.core.plan import QUANTIZED, Precision
from ptqflow.utils.errors import FaultyResultError

# A model that runs in less than 0.2 ms is "tiny". Call overhead hides much of its time, so the
# solver mainly weighs a fixed penalty for each layer that does not compute in integers.
MIN_TIMED_NS = 200_000.0
# Costs are rounded to millionths for the linear program, so that float error never breaks a tie.
RESOLUTION = 1e6
# Fewer runtimes support dynamic layers, so a solution with any pays this penalty: 1% of the time.
DYNAMIC_MARGIN = 0.01

# A precision for each node name.
Choice = Mapping[str, Precision]


@dataclass(frozen=True)
class Cost:
    # In nanoseconds for each run.
    time: float = 0.0
    # The error's power, as a share of the outputs' power.
    noise: float = 0.0
    # Other drawbacks, mainly file size, in terms of time: 0.05 is as bad as being 5% slower.
    penalty: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.time + other.time, self.noise + other.noise, self.penalty + other.penalty)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.time - other.time, self.noise - other.noise, self.penalty - other.penalty)

    def weighted(self, rates: "Cost") -> float:
        return self.time * rates.time + self.noise * rates.noise + self.penalty * rates.penalty

    @property
    def sqnr_db(self) -> float:
        return -10 * math.log10(max(self.noise, 1e-20))


def total(costs: Iterable[Cost]) -> Cost:
    time = noise = penalty = 0.0
    for cost in costs:
        time, noise, penalty = time + cost.time, noise + cost.noise, penalty + cost.penalty
    return Cost(time, noise, penalty)


class Conversion(NamedTuple):
    """The cost of quantizing or dequantizing one tensor: an edge of the minimum cut.

    It is paid if some node in `integer` computes in integers and some node in `other` does not. An
    empty `other` stands for a side that is always float.
    """

    cost: Cost
    integer: tuple[str, ...]
    other: tuple[str, ...]

    def is_paid(self, choice: Choice) -> bool:
        stays_integer = self.other and all(choice[name] == "integer" for name in self.other)
        return not stays_integer and any(choice[name] == "integer" for name in self.integer)


class Solution(NamedTuple):
    problem: "Problem"
    choice: Choice
    cost: Cost

    @property
    def quantizes(self) -> bool:
        """True if any layer has integer weights."""
        return any(self.choice[name] in QUANTIZED for name in self.problem.layers)

    @property
    def log_time(self) -> float:
        """The logarithm of the time, so that a difference of 0.03 means 3% slower."""
        # hypot leaves long times as they are, and flattens the differences between tiny ones.
        return math.log(math.hypot(self.cost.time, MIN_TIMED_NS))


@dataclass(eq=False)
class Problem:
    # The names of the nodes that have weights.
    layers: list[str]
    # For each node in running order, the cost of each legal precision. The preferred one is first.
    options: dict[str, dict[Precision, Cost]] = field(default_factory=dict)
    conversions: list[Conversion] = field(default_factory=list)
    # The cost of all the nodes that have no choice.
    rest: Cost = Cost()

    def solve(self, noise_weight: float) -> Solution:
        """Minimize time / `time_unit` + `noise_weight` x noise + penalty."""
        rates = self.rates(noise_weight)
        mixed = self._solve(rates, allow_dynamic=True)
        if "dynamic" not in mixed.choice.values():
            return mixed
        static = self._solve(rates, allow_dynamic=False)
        gain = static.cost.weighted(rates) - mixed.cost.weighted(rates)
        return mixed if gain >= DYNAMIC_MARGIN else static

    def rates(self, noise_weight: float) -> Cost:
        return Cost(1 / self.time_unit, noise_weight, 1)

    def solution(self, choice: Choice) -> Solution:
        return Solution(self, choice, self.rest + self.cost_of(choice, choice))

    def preferred(self) -> Solution:
        """Give every node its preferred precision, which is integer wherever that is legal."""
        return self.solution({name: next(iter(legal)) for name, legal in self.options.items()})

    @functools.cached_property
    def integer_time(self) -> float:
        return self.preferred().cost.time

    @property
    def time_unit(self) -> float:
        """The time that counts as 100%. A tiny model's is inflated, so that time matters less."""
        return max(self.integer_time, MIN_TIMED_NS**2 / self.integer_time)

    @property
    def is_tiny(self) -> bool:
        return self.integer_time < MIN_TIMED_NS

    def cost_of(self, nodes: Choice, whole: Choice) -> Cost:
        """Sum the costs of `nodes` and of their conversions. `whole` has every node's precision."""
        conversions = {id(edge): edge for name in nodes for edge in self.conversions_of(name)}
        paid = (edge.cost for edge in conversions.values() if edge.is_paid(whole))
        return total((*(self.options[name][precision] for name, precision in nodes.items()), *paid))

    def cost_alone(self, name: str) -> Cost:
        """Return a node's cost in its preferred precision, with all other nodes in float."""
        node = {name: next(iter(self.options[name]))}
        return self.cost_of(node, defaultdict(lambda: "float", node))

    def conversions_of(self, name: str) -> list[Conversion]:
        return self._conversions_by_node.get(name, [])

    @functools.cached_property
    def _conversions_by_node(self) -> dict[str, list[Conversion]]:
        by_node = defaultdict(list)
        for conversion in self.conversions:
            for name in (*conversion.integer, *conversion.other):
                by_node[name].append(conversion)
        return by_node

    def _solve(self, rates: Cost, allow_dynamic: bool) -> Solution:
        # `rounded` caps each cost at RESOLUTION, to keep the linear program well conditioned. With
        # a huge noise weight all costs would hit the cap, so they are first divided by `unit`.
        unit = max(1.0, rates.noise / RESOLUTION)

        def rounded(cost: Cost) -> float:
            return round(min(cost.weighted(rates) / unit, RESOLUTION) * RESOLUTION)

        # Neighbours care only whether a node is integer. So its fallback, the cheapest of its other
        # precisions, can be chosen before the minimum cut.
        fallbacks: dict[str, Precision] = {}
        integer_costs = np.zeros(len(self.options))
        for index, (name, legal) in enumerate(self.options.items()):
            may_be_dynamic = allow_dynamic or next(iter(legal)) == "dynamic"
            others = [p for p in legal if p != "integer" and (p != "dynamic" or may_be_dynamic)]
            if others:
                fallbacks[name] = min(others, key=lambda p: rounded(self.options[name][p]))
                extra = rounded(legal.get("integer", Cost())) - rounded(legal[fallbacks[name]])
                integer_costs[index] = extra - 0.5  # The half unit makes integer win a tie.
        is_integer = self._minimum_cut(
            integer_costs,
            np.array([rounded(conversion.cost) for conversion in self.conversions]),
            must=np.array([name not in fallbacks for name in self.options], bool),
            may=np.array(["integer" in legal for legal in self.options.values()], bool),
        )
        pairs = zip(self.options, is_integer, strict=True)
        return self.solution({name: "integer" if x else fallbacks[name] for name, x in pairs})

    def _minimum_cut(
        self, node_costs: np.ndarray, edge_costs: np.ndarray, must: np.ndarray, may: np.ndarray
    ) -> np.ndarray:
        """Return which nodes are integer, given those that `must` and those that `may` be.

        A variable x is 1 for an integer node, and a variable z is 1 for a paid conversion.
        """
        if not self.conversions:
            return np.asarray(must | (may & (node_costs < 0)))
        ones = np.ones(len(edge_costs))
        variables = solve_program(
            np.concatenate([node_costs, edge_costs]),
            constraints=scipy.optimize.LinearConstraint(self._constraints, ub=0),
            bounds=scipy.optimize.Bounds(np.append(must, 0 * ones), np.append(may, ones)),
        )
        # A minimum cut's optimum has only zeros and ones, so the threshold only absorbs rounding.
        return np.asarray(variables[: len(node_costs)] > 0.5)

    @functools.cached_property
    def _constraints(self) -> Any:
        """Build the sparse matrix of x[integer] - x[other] - z <= 0, for each conversion's z."""
        x = {name: number for number, name in enumerate(self.options)}
        entries, row = list[tuple[int, int, int]](), 0
        for z, conversion in enumerate(self.conversions, len(x)):
            for integer, other in itertools.product(conversion.integer, conversion.other or [None]):
                entries += [(row, z, -1), (row, x[integer], 1)]
                entries += [] if other is None else [(row, x[other], -1)]
                row += 1
        rows, columns, factors = np.array(entries, int).reshape(-1, 3).T
        shape = row, len(x) + len(self.conversions)
        return scipy.sparse.csr_array((factors, (rows, columns)), shape)


def solve_program(costs: np.ndarray, **terms: Any) -> np.ndarray:
    """Solve a linear or integer program, given as `scipy.optimize.milp` takes it."""
    result = scipy.optimize.milp(costs, **terms)
    if not result.success:
        raise FaultyResultError(
            f"The solver found no precisions for this model: {result.message}\n"
            "Check the calibration data for extreme values, or set quantize.mode."
        )
    return np.asarray(result.x)
