"""Divide one set of settings among the graphs of a model, such as an encoder and its decoder."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ptqflow.backends.node_settings import matches_in, matching
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.core.options import QuantizeOptions
from ptqflow.graph.files import weight_bytes
from ptqflow.quantizer.graphs import Graph
from ptqflow.quantizer.shared_weights import WeightPool
from ptqflow.transforms.normalize import normalize
from ptqflow.utils.errors import InputError

# The decoder for cached steps copies the rescales and plan of the decoder that starts the cache.
# So it has no calibration that could serve another plan.
CACHED = "decoder_with_past"


def divided(graphs: Mapping[str, Graph]) -> dict[str, Graph]:
    """Give each graph its part of the settings, which all of them start with, and one pool."""
    if len(graphs) == 1:
        return dict(graphs)
    options = next(iter(graphs.values())).options
    check_divisible(options, len(graphs))
    _check_entries(graphs, options)
    budgets = _size_budgets(graphs, options.budget_mb) if options.budget_mb else {}
    parts, pool = {}, WeightPool()
    for name, graph in graphs.items():
        own = replace(_matching_part(name, graph, options), budget_mb=budgets.get(name))
        parts[name] = replace(graph, options=own, name=name, pool=pool)
    return parts


def calibrating(name: str, options: CalibrateOptions) -> CalibrateOptions:
    """Return the options with which to calibrate a graph ahead of any plan."""
    return replace(options, equalize="none", smooth="none") if name == CACHED else options


def check_divisible(options: QuantizeOptions, graphs: int) -> None:
    if graphs > 1 and options.budget_drop is not None:
        raise InputError(
            "quantize.budget_drop tunes one graph by its own metric, and this model has several.\n"
            "Set quantize.budget_sqnr_db, which each graph must reach, and sweep over its values."
        )


def _size_budgets(graphs: Mapping[str, Graph], total_mb: float) -> dict[str, float]:
    """Divide a size budget by the graphs' float sizes."""
    sizes = {name: weight_bytes(normalize(graph.model)) / 1e6 for name, graph in graphs.items()}
    budgets = {name: total_mb * size / sum(sizes.values()) for name, size in sizes.items()}
    if CACHED in graphs:
        # It stores what the first decoder chose, but for the layers that it lacks. At 4 bits, those
        # save only an eighth of their float size.
        both, saved = budgets["decoder"] + budgets[CACHED], (sizes["decoder"] - sizes[CACHED]) / 8
        budgets |= {"decoder": (both + saved) / 2, CACHED: (both - saved) / 2}
    return budgets


def _check_entries(graphs: Mapping[str, Graph], options: QuantizeOptions) -> None:
    """Refuse an entry that selects nothing in any graph."""
    matches = [entry.match for entry in options.operators]
    entries = {"include": options.include, "exclude": options.exclude, "operators": matches}
    for key, listed in entries.items():
        for entry in listed:
            nodes = [graph.model.graph for graph in graphs.values()]
            if entry not in graphs and not any(matches_in(graph, entry) for graph in nodes):
                matching(nodes[0], [entry], f"quantize.{key}")


def _matching_part(name: str, graph: Graph, options: QuantizeOptions) -> QuantizeOptions:
    """Keep the entries that select nodes of this graph. The graph's name selects them all."""

    def inside(entries: Iterable[str]) -> tuple[str, ...]:
        found = (e for e in entries if e == name or matches_in(graph.model.graph, e))
        return tuple("*" if entry == name else entry for entry in found)

    include = inside(options.include)
    exclude = ("*",) if options.include and not include else inside(options.exclude)
    operators = (replace(e, match=m) for e in options.operators for m in inside([e.match]))
    return replace(options, include=include, exclude=exclude, operators=tuple(operators))
