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
# a burst of background load cannot spoil all the runs of one probe.
GROUPS, ROUNDS, RUNS_IN_A_ROUND = 5, 8, 2
# Windows counts a thread's time in steps of 16 ms, so it needs the wall clock.
CLOCK = time.thread_time_ns if hasattr(time, "CLOCK_THREAD_CPUTIME_ID") else time.perf_counter_ns


@dataclass(frozen=True)
class Run:
    """A probe in one precision, ready to be timed."""

    session: Session
    feed: Feed
    # The units of work for each of the table's rates. The predicted time is work @ rates.
    work: list[float]


def measure_table(target: Target) -> tuple[TimeTable, float]:
    """Return the fitted table, and its median relative error on the probes."""
    all_trials, work, times = list(trials()), [], []
    for group in progress(range(GROUPS), "Timing"):
        runs = [run for trial in all_trials[group::GROUPS] for run in prepare(trial, target)]
        work += [run.work for run in runs]
        times += min_times(runs)
        del runs
    return fit_table(work, times)


def prepare(trial: Trial, target: Target) -> Iterator[Run]:
    model = trial.probe.model()
    feed = {"x": np.random.default_rng(0).random(trial.probe.input_shape, np.float32)}
    for precision in trial.precisions:
        quantized = _quantized(model, _assignment(trial.probe, precision), target)
        yield Run(Session(quantized), feed, work_of(trial.probe, precision))


def min_times(runs: Sequence[Run]) -> list[float]:
    """Each probe's shortest time, since other programs can only add to the true one."""
    times = [math.inf] * len(runs)
    for _ in range(ROUNDS):
        for index, run in enumerate(runs):
            for _ in range(RUNS_IN_A_ROUND):
                start = CLOCK()
                run.session.run(run.feed)
                times[index] = min(times[index], CLOCK() - start)
    return times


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
    # No kernel's time depends on its scale, so one range serves every tensor.
    unit_range = TensorStatistics.of(np.linspace(0, 1, 16))
    statistics = dict.fromkeys(edit.values_of(model.graph), unit_range)
    plan = fit(model, assignment, statistics, target, QuantizeOptions(method="minmax"))
    return write_qdq(model, plan)


def work_of(probe: Probe, precision: Precision) -> list[float]:
    """Time is linear in the rates, so a table with one rate of 1 counts that rate's work."""
    graph, assignment = probe.model().graph, _assignment(probe, precision)

    def size(value: ir.Value) -> float:
        return math.prod(value.shape.numpy()) if value.shape else 1

    units = (TimeTable(*row) for row in np.eye(len(RATES)))
    return [
        Timing(unit, size).total(graph, lambda node: assignment[edit.name(node)].precision)
        for unit in units
    ]
