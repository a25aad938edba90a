"""Follow a run through its steps, and estimate the time that is left.

A command opens a run with `running`. Inside it, the engine marks each `step`, and wraps its long
loops in `progress`. Outside a run, those two do nothing. No result depends on anything here.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from ptqflow.utils.status_line import status_line

T = TypeVar("T")

# The steps in their order, each with its work. That is its share of the time on two classifiers, a
# detector and a transformer, with TYPICAL_SAMPLES to calibrate on and as many to evaluate on.
STEPS = {
    "Loading": 1.0,
    "Reading the data": 2.0,
    "Normalizing": 2.0,
    "Calibrating": 15.0,
    "Measuring sensitivity": 9.0,
    "Choosing precisions": 2.0,
    "Fitting scales": 6.0,
    "Refining weights": 21.0,
    "Measuring": 4.0,
    "Verifying": 3.0,
    "Evaluating": 6.0,
    "Checking ranges": 8.0,
    "Timing": 16.0,
    "Writing the report": 3.0,
    "Logging to MLflow": 10.0,
    "Saving": 1.0,
}
FOR_EACH_GRAPH = list(STEPS)[2 : list(STEPS).index("Evaluating")]
TYPICAL_SAMPLES = 32
PASSES_OVER = {"calibration": ("Calibrating", "Fitting scales"), "evaluation": ("Evaluating",)}
# Before this share of the work is done, the pace says too little to give a time.
MIN_SHARE_DONE = 0.08
# A long call shows no progress, so at least this share of its time so far is taken to remain.
MIN_REST = 0.25


class Loop(NamedTuple):
    label: str = ""
    began: float = 0.0
    done: int = 0
    total: int | None = None


@dataclass
class Run:
    # After loading and reading, the run goes from step `first` to step `last`.
    first: str = "Loading"
    last: str = "Saving"
    # The time and the work before this step. A pipeline's stage takes them over from the last one.
    seconds: float = 0.0
    work_done: float = 0.0
    # For a point of a sweep: a title, the points before and after it, and the earlier ones' time.
    title: str = ""
    points_done: int = 0
    points_to_come: int = 0
    earlier_seconds: float = 0.0

    # For a model with several graphs: the one at work, and how many follow it.
    graph: str = ""
    graphs_to_come: int = 0

    step: str = "Loading"
    since: float = field(default_factory=lambda: monotonic())
    work: dict[str, float] = field(default_factory=lambda: dict(STEPS))
    loop: Loop = field(default_factory=Loop)

    def enter(self, name: str) -> None:
        """Go on to a step. One that is repeated, as in each trial, counts each time."""
        now = monotonic()
        self.seconds += now - self.since
        self.work_done += self.work[self.step]
        self.step, self.since, self.loop = name, now, Loop()

    def seconds_left(self) -> float | None:
        """Estimate the rest of this step, and then the later steps at the pace of the run."""
        done, work, now, names = self.work_done, self.work[self.step], monotonic(), list(STEPS)
        start = max(names.index(self.step) + 1, names.index(self.first))
        later = sum(self.work[name] for name in names[start : names.index(self.last) + 1])
        later += self.graphs_to_come * sum(self.work.get(name, 0) for name in FOR_EACH_GRAPH)
        spent = now - self.since
        _, began, count, total = self.loop
        share = min(count / total, 1) if total else 0
        # Early in a run the pace says little, but the loop of a large step can stand in for it.
        least = MIN_SHARE_DONE * (done + work + later)
        if done + (work if share else 0) < least:
            return None
        expected = work * self.seconds / done - spent if done >= least else 0
        by_loop = (now - began) / share if share else MIN_REST * spent
        rest = max(expected, by_loop) * (1 - share)
        return rest + later * (self.seconds + spent + rest) / (done + work)

    def status(self) -> tuple[str, float]:
        """A line like "Calibrating 12/32, 00:09 so far, about 00:40 left", and the share done."""
        elapsed = self.earlier_seconds + self.seconds + monotonic() - self.since
        label, _, count, total = self.loop
        counted = "" if label in self.step.lower() else f": {label}"
        counted += f" {count}/{total}" if total else f" {count}" if count else ""
        text = (
            f"{self.title}{self.graph}{self.step}{counted}, {tqdm.format_interval(elapsed)} so far"
        )
        if (left := self.seconds_left()) is None and not self.points_done:
            return text, 0.0
        left = left or 0.0
        left += self.points_to_come * (elapsed + left) / (self.points_done + 1)
        text += f", about {tqdm.format_interval(left + 1)} left"
        return text, elapsed / (elapsed + left or 1)


_runs: list[Run] = []


@contextlib.contextmanager
def running(is_plain: bool = False, **fields: Any) -> Iterator[Run]:
    """Show a new `Run`, unless an outer one is shown. With `is_plain`, never draw a bar."""
    run, is_hidden = Run(**fields), _runs or os.environ.get("PTQFLOW_NO_PROGRESS")
    _runs.append(run)
    try:
        with contextlib.nullcontext() if is_hidden else status_line(run.status, is_plain):
            yield run
    finally:
        _runs[:] = [other for other in _runs if other is not run]
        run.enter(run.last)


def step(name: str) -> None:
    for run in _runs:
        if name != run.step:
            run.enter(name)


def expect_samples(role: str | None, count: int) -> None:
    """Weigh the steps that go through a whole split by its number of samples."""
    for run in _runs:
        for name in PASSES_OVER.get(role or "", ()):
            run.work[name] = STEPS[name] * max(count, 1) / TYPICAL_SAMPLES


def each_graph(graphs: Mapping[str, T]) -> Iterator[tuple[str, T]]:
    """Go through a model's graphs, and show which is at work. Its subgraphs count as part of it."""
    runs = [run for run in _runs if len(graphs) > 1 and not run.graph]
    for number, (name, graph) in enumerate(graphs.items(), 1):
        for run in runs:
            run.graph, run.graphs_to_come = f"{name}: ", len(graphs) - number
        yield name, graph
    for run in runs:
        run.graph = ""


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    if total is None and isinstance(items, Sized):
        total = len(items)
    began = monotonic()
    for count, item in enumerate(items, 1):
        yield item
        for run in _runs:
            # A finished loop says nothing about the rest of its step.
            run.loop = Loop() if count == total else Loop(label.lower(), began, count, total)
