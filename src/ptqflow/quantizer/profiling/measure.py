"""Time the probes in each precision, and fit a table's rates to those times."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from scipy.optimize import nnls

from ptqflow.backends.target import Target
from ptqflow.backends.writer.write import write_qdq
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Assignment, Decision, Precision
from ptqflow.core.statistics import TensorStatistics
from ptqflow.core.time_table import RATES, TimeTable
from ptqflow.graph import edit
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.costs.timing import Timing
from ptqflow.quantizer.fitting.fit import fit
from ptqflow.quantizer.profiling.probes import Probe, Trial, trials
from ptqflow.runtime.session import Feed, Session
from ptqflow.utils.progress import progress

# Probes are loaded a group at a time, to bound memory. Each round times the whole group, so that
# a burst of load spoils no probe in all of its runs.
GROUPS, ROUNDS, RUNS_IN_A_ROUND = 5, 8, 2
# Windows counts a thread's time in steps of 16 ms, so there the clock on the wall must do.
CLOCK = time.thread_time_ns if hasattr(time, "CLOCK_THREAD_CPUTIME_ID") else time.perf_counter_ns


@dataclass(frozen=True)
class Run:
    """A probe in one precision, ready to be timed."""

    session: Session
    feed: Feed
    # How often each of the table's rates is paid.
    work: list[float]


def measure_table(target: Target) -> tuple[TimeTable, float]:
    """The table, and the median share by which it misses a probe's time."""
    every, work, times = list(trials()), [], []
    for group in progress(range(GROUPS), "Timing"):
        runs = [run for trial in every[group::GROUPS] for run in prepare(trial, target)]
        work += [run.work for run in runs]
        times += least_times(runs)
        del runs
    return fit_table(work, times)


def prepare(trial: Trial, target: Target) -> Iterator[Run]:
    model = trial.probe.model()
    feed = {"x": np.random.default_rng(0).random(trial.probe.input_shape, np.float32)}
    for precision in trial.precisions:
        quantized = _quantized(model, _assignment(trial.probe, precision), target)
        yield Run(Session(quantized), feed, work_of(trial.probe, precision))


def least_times(runs: Sequence[Run]) -> list[float]:
    """Other programs only ever add time, so the least of several runs is the device's own."""
    least = [math.inf] * len(runs)
    for _ in range(ROUNDS):
        for index, run in enumerate(runs):
            for _ in range(RUNS_IN_A_ROUND):
                start = CLOCK()
                run.session.run(run.feed)
                least[index] = min(least[index], CLOCK() - start)
    return least


def fit_table(work: Sequence[Sequence[float]], times: Sequence[float]) -> tuple[TimeTable, float]:
    """Non-negative least squares on the relative error."""
    shares = np.array(work) / np.array(times)[:, None]
    norms = np.linalg.norm(shares, axis=0)
    rates = nnls(shares / norms, np.ones(len(shares)))[0] / norms
    table = TimeTable(*(float(f"{rate:.3g}") for rate in rates))
    return table, float(np.median(np.abs(shares @ rates - 1)))


def _assignment(probe: Probe, precision: Precision) -> Assignment:
    graph = probe.model().graph
    layers = layers_of(graph)
    if precision == "integer":
        biases = {layer.bias_add for layer in layers}
        chosen = {edit.name(node) for node in graph if node not in biases} - probe.floats
    else:
        chosen = {layer.name for layer in layers}
    names = map(edit.name, graph)
    return {name: Decision(precision if name in chosen else "float", "a probe") for name in names}


def _quantized(model: ir.Model, assignment: Assignment, target: Target) -> ir.Model:
    if all(decision.precision == "float" for decision in assignment.values()):
        return model
    # No kernel's time depends on its grid, so one range serves every tensor.
    anything = TensorStatistics.of(np.linspace(0, 1, 16))
    statistics = dict.fromkeys(edit.values_of(model.graph), anything)
    return write_qdq(
        model, fit(model, assignment, statistics, target, QuantizeOptions(method="minmax"))
    )


def work_of(probe: Probe, precision: Precision) -> list[float]:
    graph, assignment = probe.model().graph, _assignment(probe, precision)

    def size(value: ir.Value) -> float:
        return math.prod(value.shape.numpy()) if value.shape else 1

    units = (TimeTable(*row) for row in np.eye(len(RATES)))
    return [
        Timing(unit, size).total(graph, lambda node: assignment[edit.name(node)].precision)
        for unit in units
    ]
