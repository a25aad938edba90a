"""Choose each node's precision so that time, error and size together cost least.

A node is integer or not, and a conversion between two has a cost, so this is a minimum cut, which a
linear program solves exactly. The weight on the error leads from the fastest placement to the most
faithful.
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

# In nanoseconds. Well under this a model's time is mostly the call's, and ceases to count.
NEGLIGIBLE_TIME = 200_000.0
# Costs are whole millionths of the model's time, so that the last bits of a sum decide nothing.
RESOLUTION = 1e6
# A placement with dynamic layers runs on fewer runtimes, so it must be this much better.
DYNAMIC_MARGIN = 0.01


# By node name.
Choice = Mapping[str, Precision]


@dataclass(frozen=True)
class Cost:
    # In nanoseconds for each run.
    time: float = 0.0
    # As a share of the outputs' power.
    noise: float = 0.0
    # For size and the like, as a share of the model's time.
    penalty: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.time + other.time, self.noise + other.noise, self.penalty + other.penalty)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.time - other.time, self.noise - other.noise, self.penalty - other.penalty)

    def weighted(self, rates: "Cost") -> float:
        return self.time * rates.time + self.noise * rates.noise + self.penalty * rates.penalty

    @property
    def expense(self) -> float:
        """Time and size as one figure, whose differences are shares of the time."""
        return math.log(math.hypot(self.time, NEGLIGIBLE_TIME)) + self.penalty

    @property
    def sqnr_db(self) -> float:
        return -10 * math.log10(max(self.noise, 1e-20))


class Conversion(NamedTuple):
    """Paid if one of `integer` is integer, and one of `other` is not or there is none."""

    cost: Cost
    integer: tuple[str, ...]
    other: tuple[str, ...]

    def is_paid(self, choice: Choice) -> bool:
        is_inside = self.other and all(choice[name] == "integer" for name in self.other)
        return not is_inside and any(choice[name] == "integer" for name in self.integer)


class Solution(NamedTuple):
    choice: Choice
    cost: Cost
    error_weight: float
    # Whether any layer has integer weights.
    quantizes: bool


@dataclass
class Problem:
    layers: list[str]
    # By node name, in running order: the precisions that are legal, the preferred one first.
    options: dict[str, dict[Precision, Cost]] = field(default_factory=dict)
    conversions: list[Conversion] = field(default_factory=list)
    # Of all the nodes that have no choice.
    rest: Cost = Cost()

    def rates(self, error_weight: float) -> Cost:
        """`error_weight` is how many times its time a model would give for a noise of 1."""
        return Cost(1 / self.usual_time(), error_weight, 1)

    def solve(self, error_weight: float) -> Solution:
        rates = self.rates(error_weight)
        mixed = self._solve(rates, with_dynamic=True)
        if "dynamic" not in mixed.choice.values():
            return mixed
        static = self._solve(rates, with_dynamic=False)
        is_clear = mixed.cost.weighted(rates) + DYNAMIC_MARGIN <= static.cost.weighted(rates)
        return mixed if is_clear else static

    def preferred(self) -> Solution:
        return self._solution({name: next(iter(own)) for name, own in self.options.items()}, 1.0)

    def between(self, start: Solution, end: Solution, count: int) -> Solution:
        """`start`, with `end`'s choice for the first `count` nodes, or for the last if negative."""
        names = list(self.options)
        taken = names[:count] if count >= 0 else names[count:]
        choice = {**start.choice, **{name: end.choice[name] for name in taken}}
        return self._solution(choice, start.error_weight)

    def usual_time(self) -> float:
        """The change in time that adds 1 to the expense: for all but tiny models, their time."""
        return self.integer_time + NEGLIGIBLE_TIME**2 / self.integer_time

    @property
    def smallness(self) -> float:
        """From 0, to 1 for a model that is too small to time."""
        return 1 - self.integer_time / self.usual_time()

    @functools.cached_property
    def integer_time(self) -> float:
        """With every node in its preferred precision."""
        return max(self.preferred().cost.time, 1.0)

    def cost_of(self, some: Choice, whole: Choice) -> Cost:
        """Of some nodes and of their conversions."""
        conversions = {
            id(conversion): conversion for name in some for conversion in self.conversions_of(name)
        }
        paid = (conversion.cost for conversion in conversions.values() if conversion.is_paid(whole))
        return total((*(self.options[name][precision] for name, precision in some.items()), *paid))

    def alone(self, name: str) -> Cost:
        """Of a node in its preferred precision, among float ones."""
        own = {name: next(iter(self.options[name]))}
        return self.cost_of(own, defaultdict(lambda: "float", own))

    def conversions_of(self, name: str) -> list[Conversion]:
        return self._conversions_by_node.get(name, [])

    @functools.cached_property
    def _conversions_by_node(self) -> dict[str, list[Conversion]]:
        found = defaultdict(list)
        for conversion in self.conversions:
            for name in (*conversion.integer, *conversion.other):
                found[name].append(conversion)
        return found

    @functools.cached_property
    def _conversion_rows(self) -> np.ndarray:
        """The constraints' (row, variable, factor): z >= x[integer] - x[other]."""
        index = {name: number for number, name in enumerate(self.options)}
        entries, row = list[tuple[int, int, int]](), 0
        for z, (_, integer, other) in enumerate(self.conversions, len(index)):
            for first, second in itertools.product(integer, other or [None]):
                entries += [(row, z, -1), (row, index[first], 1)]
                entries += [] if second is None else [(row, index[second], -1)]
                row += 1
        return np.array(entries)

    def _solution(self, choice: Choice, error_weight: float) -> Solution:
        quantizes = any(choice[name] in QUANTIZED for name in self.layers)
        return Solution(choice, self.rest + self.cost_of(choice, choice), error_weight, quantizes)

    def _solve(self, rates: Cost, with_dynamic: bool) -> Solution:
        # Costs have a limit, at which they tie. Larger units keep any noise under 1 below it.
        unit = max(1.0, rates.noise / RESOLUTION)

        def rounded(cost: Cost) -> float:
            return round(min(cost.weighted(rates) / unit, RESOLUTION) * RESOLUTION)

        # Apart from its neighbours, a node that is not integer takes its cheapest other precision.
        others: dict[str, Precision] = {}
        for name, legal in self.options.items():
            allowed = [p for p in legal if p != "dynamic" or with_dynamic or p == next(iter(legal))]
            if costs := {p: rounded(legal[p]) for p in allowed if p != "integer"}:
                others[name] = min(costs, key=costs.__getitem__)
        extra = [
            # A tie goes to the integer.
            rounded(legal.get("integer", Cost())) - rounded(legal[others[name]]) - 0.5
            if name in others
            else 0
            for name, legal in self.options.items()
        ]
        lower = [name not in others for name in self.options]
        upper = [("integer" in legal) for legal in self.options.values()]
        is_integer = _minimum_cut(
            np.array(extra),
            (np.array(lower, bool), np.array(upper, bool)),
            np.array([rounded(conversion.cost) for conversion in self.conversions]),
            self._conversion_rows,
        )
        choice: dict[str, Precision] = {
            name: "integer" if is_integer[number] else others[name]
            for number, name in enumerate(self.options)
        }
        return self._solution(choice, rates.noise)


def total(costs: Iterable[Cost]) -> Cost:
    time = noise = penalty = 0.0
    for cost in costs:
        time, noise, penalty = time + cost.time, noise + cost.noise, penalty + cost.penalty
    return Cost(time, noise, penalty)


def solve_program(costs: np.ndarray, **terms: Any) -> np.ndarray:
    """The variables of a linear or integer program, as `scipy.optimize.milp` takes it."""
    result = scipy.optimize.milp(costs, **terms)
    if not result.success:
        raise FaultyResultError(
            f"The solver found no precisions for this model: {result.message}\n"
            "Check the calibration data for extreme values, or set quantize.mode."
        )
    return np.asarray(result.x)


def _minimum_cut(
    costs: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    conversion_costs: np.ndarray,
    conversion_rows: np.ndarray,
) -> np.ndarray:
    """Which x are 1. Each conversion has a further variable."""
    if not conversion_rows.size:
        return np.asarray(bounds[0] | (bounds[1] & (costs < 0)))
    (row, column, value), count, free = (
        conversion_rows.T,
        len(costs),
        np.ones(len(conversion_costs)),
    )
    x = solve_program(
        np.concatenate([costs, conversion_costs]),
        constraints=scipy.optimize.LinearConstraint(
            scipy.sparse.csr_array((value, (row, column)), (row[-1] + 1, count + len(free))), ub=0
        ),
        bounds=scipy.optimize.Bounds(np.append(bounds[0], 0 * free), np.append(bounds[1], free)),
    )
    # Every corner of a minimum cut's program is whole.
    return np.asarray(x[:count] > 0.5)
