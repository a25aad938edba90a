"""Turn the subgraphs of If, Loop and Scan into graphs to quantize, with their recorded inputs."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from ptqflow.backends.node_settings import options_inside
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.core.options import QuantizeOptions
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.subgraphs import Subgraph, subgraphs_of
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.quantizer.assignment.independence import SHARES_RUNS
from ptqflow.quantizer.costs.size_budget import subgraph_budget_mb
from ptqflow.quantizer.evidence import count_different, min_samples
from ptqflow.quantizer.graphs import Graph, Parent, Planned
from ptqflow.quantizer.shared_weights import starts_cache
from ptqflow.runtime.recording import Reached, inputs_reaching
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)


def record_subgraphs(graph: Graph, planned: Planned) -> dict[str, Graph]:
    """Return the subgraphs, each with the inputs that it gets when the samples run.

    The subgraph with the most data comes first, since the others may reuse its quantized weights.
    """
    model, samples = planned.model, graph.samples
    subgraphs = subgraphs_of(model.graph)
    if not subgraphs:
        return {}
    needed = graph.parent.min_samples if graph.parent else min_samples(samples) if samples else 1
    calibrating = graph.calibrating
    if graph.runs and not graph.parent:
        calibrating = CalibrateOptions(**vars(graph.runs.calibration.rescaling), providers=())
    shares_runs, recorded = bool(graph.model.graph.meta.get(SHARES_RUNS)), []
    for subgraph in subgraphs:
        if (options := options_inside(subgraph, graph.options)) is None:
            continue
        reached = inputs_reaching(model, subgraph, samples) if samples else None
        lifted, cause = subgraph.lifted(model), _why_no_samples(subgraph, reached, needed)
        inputs = reached.samples if reached and not cause else None
        if options.budget_mb:
            budget_mb = subgraph_budget_mb(options.budget_mb, model, lifted)
            options = dataclasses.replace(options, budget_mb=budget_mb)
        calls = reached.runs if reached else 1.0
        parent = Parent(planned.plan, subgraph.name, calls, cause, needed, shares_runs)
        options = _measurable_options(options, inputs)
        child = Graph(lifted, options, inputs, None, calibrating, parent=parent, pool=graph.pool)
        recorded.append((_positions(reached), subgraph.name, child))
    return {name: child for _, name, child in sorted(recorded, key=lambda entry: -entry[0])}


def share_weights(graph: Graph, planned: Planned) -> Planned:
    """Offer a graph's quantized weights to the graphs that are planned after it."""
    model, plan = planned.model, planned.plan
    plan = dataclasses.replace(plan, rescales=graph.copied_rescales or plan.rescales)
    if graph.parent is None:
        if subgraphs_of(model.graph):
            # A graph never rescales a weight that its subgraphs read, so none is there to copy.
            graph.pool.add(model, dataclasses.replace(plan, rescales=[]), planned.statistics)
        elif starts_cache(model):
            graph.pool.add(model, plan, planned.statistics)
        return dataclasses.replace(planned, plan=plan)
    if planned.note:
        log.info("%s: %s.", graph.parent.subgraph_name, planned.note)
    block_kernels = plan.block_kernels or graph.parent.plan.block_kernels
    plan = dataclasses.replace(plan, block_kernels=block_kernels)
    graph.pool.add(model, plan, planned.statistics)
    return dataclasses.replace(planned, plan=plan, calls=graph.parent.calls, written=None)


@contextlib.contextmanager
def errors_naming(graph: Graph) -> Iterator[None]:
    """Say in which graph an error arose, if the model has several."""
    try:
        yield
    except InputError as error:
        if not (name := graph.parent.subgraph_name if graph.parent else graph.name):
            raise
        raise type(error)(f"In {name}: {error}") from error


def _why_no_samples(subgraph: Subgraph, reached: Reached | None, needed: int) -> str:
    """Return why the recorded inputs are unfit to calibrate on, or "" if they are fit."""
    if reached is None or not reached.runs:
        return "no sample reached it"
    if reached.samples is None:
        return "it reads a sequence"
    # Ranges from too few samples would clip real inputs, and no sample could be held out to check.
    if (count := count_different(reached.samples)) < needed:
        return f"only {count} different sample(s) reached it"
    loop_inputs = edit.activations(subgraph.node) if subgraph.graph.inputs else ()
    reason = why_uncalibrated(*subgraph.captured, *loop_inputs)
    return f"it {reason}" if reason else ""


def _measurable_options(options: QuantizeOptions, inputs: Samples | None) -> QuantizeOptions:
    """Drop budget_drop, as a subgraph has no labels. With a single sample, drop all tuning."""
    options = dataclasses.replace(options, budget_drop=None)
    if inputs is None or len(inputs) > 1:
        return options
    effort = "standard" if options.effort == "best" else options.effort
    return dataclasses.replace(options, effort=effort, budget_sqnr_db=None)


def _positions(reached: Reached | None) -> int:
    """Measure a subgraph's data. Count each run's smallest input, to leave out a KV cache."""
    batches = reached.samples if reached and reached.samples else ()
    sizes = ([a.size for a in batch.feed.values() if a.ndim > 1 and a.size] for batch in batches)
    return sum(min(per_input, default=1) for per_input in sizes)
