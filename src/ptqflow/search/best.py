"""The steps of effort `best`. Each is kept only if it wins on the tuning samples."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ptqflow.graph.layer import layers_of
from ptqflow.planning.costs import CONVERSION, INTEGER_MULTIPLY, Costs
from ptqflow.planning.noise import convs_behind
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Plan
from ptqflow.search.builder import Builder

log = logging.getLogger(__name__)

# Smaller gains are within what another draw of tuning samples would move.
LEAST_GAIN_DB = 0.1
# The share of the integer model's predicted time that float layers may add.
FLOAT_BUDGET = 0.1
FLOAT_CANDIDATES = 3


@dataclass(frozen=True)
class Variant:
    options: QuantizeOptions
    thorough: bool = False
    keep_float: dict[str, str] = field(default_factory=dict)


def find_best(
    start: Variant,
    builder: Callable[[bool], Builder],
    sqnr_db: Callable[[Plan], float],
    rank_layers: Callable[[QuantizeOptions], list[str]],
) -> tuple[Variant, list[dict[str, Any]]]:
    def build(variant: Variant) -> Plan:
        return builder(variant.thorough).build(variant.options, variant.keep_float)

    best, plan = start, build(start)
    record = sqnr_db(plan)
    steps = [{"step": "standard", "sqnr_db": round(record, 3), "kept": True}]

    def attempt(step: str, variant: Variant) -> None:
        nonlocal best, record
        score = sqnr_db(build(variant))
        kept = score >= record + LEAST_GAIN_DB
        steps.append({"step": step, "sqnr_db": round(score, 3), "kept": kept})
        log.info(
            "%s: %.1f dB against %.1f, %s.", step, score, record, "kept" if kept else "dropped"
        )
        best, record = (variant, score) if kept else (best, record)

    for method in ("mse", "minmax", "percentile"):
        if method != start.options.method:
            options = dataclasses.replace(best.options, method=method)
            attempt(f"method {method}", dataclasses.replace(best, options=options))
    for names in _affordable(
        builder(False), plan, rank_layers(best.options), lambda: best.keep_float
    ):
        floats = best.keep_float | dict.fromkeys(
            names, "sensitive, and cheap in float (effort best)"
        )
        attempt(f"float {', '.join(names)}", dataclasses.replace(best, keep_float=floats))
    attempt("more positions and mirror images", dataclasses.replace(best, thorough=True))
    return best, steps


def _affordable(
    builder: Builder, plan: Plan, ranking: list[str], already: Callable[[], dict[str, str]]
) -> Iterator[list[str]]:
    """Sensitive layers, each with the Convs that would otherwise still round its input."""
    layers, costs = (
        {layer.name: layer for layer in layers_of(builder.model.graph)},
        Costs(builder.statistics),
    )
    budget = FLOAT_BUDGET * INTEGER_MULTIPLY * sum(map(costs.in_float, layers.values()))

    def cost(names: set[str]) -> float:
        chosen = [layers[name] for name in sorted(names)]
        converting = sum(
            CONVERSION[layer.channel_axis] * costs.size(layer.output) for layer in chosen
        )
        return sum(map(costs.saving, chosen)) + converting / 2

    offered = 0
    for name in ranking[: len(ranking) // 3]:
        makers = [maker.name for maker in convs_behind(layers[name].input)]
        names = [n for n in (*makers[:1], name) if n in plan.layers and n not in already()]
        if names and offered < FLOAT_CANDIDATES and cost({*names, *already()}) <= budget:
            offered += 1
            yield names
