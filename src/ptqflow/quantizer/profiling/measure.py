"""Time small generated models (probes) in each precision, and fit a time table to those times."""

import math
import time
from collections.abc import Sequence
from itertools import product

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
from ptqflow.quantizer.profiling.probes import Probe, probes_to_time
from ptqflow.runtime.session import Session
from ptqflow.utils.progress import progress

# Probes are loaded a group at a time, to bound memory. Each round times the whole group, so that
# a burst of background load cannot spoil all the runs of one probe.
GROUPS, ROUNDS, RUNS_IN_A_ROUND = 5, 8, 2
# Windows counts a thread's time in steps of 16 ms, so it needs the wall clock.
CLOCK = time.thread_time_ns if hasattr(time, "CLOCK_THREAD_CPUTIME_ID") else time.perf_counter_ns


def measure_table(target: Target) -> tuple[TimeTable, float]:
    """Return the fitted table, and its median relative error on the probes."""
    probes, work, times = list(probes_to_time()), [], []
    for start in progress(range(GROUPS), "Timing"):
        group = probes[start::GROUPS]
        work += [work_of(probe, precision) for probe, precision in group]
        times += min_times(group, target)
    return fit_table(work, times)


def min_times(group: list[tuple[Probe, Precision]], target: Target) -> list[float]:
    """Each probe's shortest time, since background load can only make a run slower."""
    sessions = [Session(quantized(probe, precision, target)) for probe, precision in group]
    random, times = np.random.default_rng(0), [math.inf] * len(group)
    feeds = [{"x": random.random(probe.input_shape, np.float32)} for probe, _ in group]
    for _, index, _ in product(range(ROUNDS), range(len(group)), range(RUNS_IN_A_ROUND)):
        start = CLOCK()
        sessions[index].run(feeds[index])
        times[index] = min(times[index], CLOCK() - start)
    return times


def fit_table(work: Sequence[Sequence[float]], times: Sequence[float]) -> tuple[TimeTable, float]:
    """Fit non-negative rates to the times. Return the table and its median relative error."""
    shares = np.array(work) / np.array(times)[:, None]
    norms = np.linalg.norm(shares, axis=0)
    rates = nnls(shares / norms, np.ones(len(shares)))[0] / norms
    table = TimeTable(*(float(f"{rate:.3g}") for rate in rates))
    return table, float(np.median(np.abs(shares @ rates - 1)))


def _assignment(probe: Probe, precision: Precision) -> Assignment:
    graph = probe.model().graph
    chosen = {layer.node for layer in layers_of(graph)}
    if precision == "integer":
        chosen = set(graph) - {layer.bias_add for layer in layers_of(graph)} - probe.floats
    return {edit.name(n): Decision(precision if n in chosen else "float", "a probe") for n in graph}


def quantized(probe: Probe, precision: Precision, target: Target) -> ir.Model:
    model, assignment = probe.model(), _assignment(probe, precision)
    if precision == "float":
        return model
    # No kernel's time depends on its scale, so one range serves every tensor.
    unit_range = TensorStatistics.of(np.linspace(0, 1, 16))
    statistics = dict.fromkeys(edit.values_of(model.graph), unit_range)
    plan = fit(model, assignment, statistics, target, QuantizeOptions(method="minmax"))
    return write_qdq(model, plan)


def work_of(probe: Probe, precision: Precision) -> list[float]:
    """Count the probe's work for each rate of the time table, such as its float multiply-adds.

    Time is linear in the rates, so each count is the time with that rate at 1 and the rest at 0.
    """
    graph, assignment = probe.model().graph, _assignment(probe, precision)

    def size(value: ir.Value) -> float:
        return math.prod(value.shape.numpy()) if value.shape else 1

    precisions = {node: assignment[edit.name(node)].precision for node in graph}
    timings = (Timing(TimeTable(*unit), size) for unit in np.eye(len(RATES)))
    return [timing.total(graph, precisions.__getitem__) for timing in timings]
