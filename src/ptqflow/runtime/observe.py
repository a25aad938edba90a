"""Run a model over samples, for its outputs (`predict`) or its inner tensors (`observe`).

A pass over the samples is slow, so code that needs inner tensors is written as an `Observer`. An
observer can share the pass of `calibration.collect.measure`, or get its own from `run_observer`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.runtime.draws import repeatable
from ptqflow.runtime.session import CPU, Arithmetic, Feed, Model, Session
from ptqflow.utils.parallel import cores, ordered_map
from ptqflow.utils.progress import progress

K = TypeVar("K")
R = TypeVar("R")
S = TypeVar("S", bound=Any)

# The bytes that all threads' tensors may take together. A large model gets fewer threads.
MEMORY_BUDGET = 1_000_000_000


class Observer(Protocol):
    """Receives the values of `tensors` for each batch of `samples`."""

    tensors: list[str]
    samples: Samples

    def record(self, index: int, arrays: Arrays) -> None:
        """Take the tensors of batch `samples[index]`. Threads call this in any order."""


class Runnable(Protocol):
    """A loaded model, such as a Session."""

    def run(self, feed: Feed, name: str, /) -> Arrays: ...


def run_observer(
    model: ir.Model, observer: Observer, label: str, providers: Sequence[str] = (CPU,)
) -> None:
    if observer.tensors:
        list(observe(model, observer.tensors, observer.samples, observer.record, label, providers))


def observe(
    model: ir.Model,
    tensors: Sequence[str],
    samples: Samples,
    summarize: Callable[[int, Arrays], R],
    label: str,
    providers: Sequence[str] = (CPU,),
) -> Iterator[R]:
    """Yield `summarize(batch number, tensors)` for each batch in order, working on threads."""
    session = Session(repeatable(tapped(model, tensors)), providers, is_tapped=True)

    def tensors_of(index: int) -> Arrays:
        batch = samples[index]
        return _arrays(session.run(batch.feed, batch.names[0]), batch.without_repeats)

    # Run the first batch alone, to see how much memory a thread needs. Its tensors are kept in a
    # list, so that `work` can pop them and free their memory.
    first = [tensors_of(0)]
    workers = worker_count(sum(array.nbytes for array in first[0].values()))

    def work(index: int) -> R:
        return summarize(index, tensors_of(index) if index else first.pop())

    yield from progress(ordered_map(work, range(len(samples)), workers), label, len(samples))


def worker_count(bytes_per_run: float) -> int:
    return int(np.clip(MEMORY_BUDGET / (bytes_per_run + 1), 1, cores()))


def accumulate(summaries: Iterable[dict[K, S]]) -> dict[K, S]:
    """Add up the batches' statistics, tensor by tensor."""
    totals: dict[K, S] = {}
    for summary in summaries:
        for name, entry in summary.items():
            totals[name] = totals[name] + entry if name in totals else entry
    return totals


def predict(
    model: Model, samples: Samples, arithmetic: Arithmetic = "native", label: str = "Running"
) -> Iterator[Arrays]:
    """Yield each batch's outputs. A stateful model's states carry over from frame to frame."""
    yield from outputs_of(Session(repeatable(model), arithmetic=arithmetic), samples, label)


def outputs_of(session: Runnable, samples: Samples, label: str) -> Iterator[Arrays]:
    """`predict` for a model that is already loaded."""

    def run(index: int) -> Arrays:
        batch = samples[index]
        return _arrays(session.run(batch.feed, batch.names[0]), batch.trim)

    is_streaming = samples.longest_sequence > 0
    results = _streamed(session, samples) if is_streaming else ordered_map(run, range(len(samples)))
    yield from progress(results, label, len(samples))


def _streamed(session: Runnable, samples: Samples) -> Iterator[Arrays]:
    frame, outputs, states = None, Arrays(), Arrays()
    for batch in samples:
        if batch.frame and batch.frame.follows(frame):
            states |= {name: outputs[source] for name, source in batch.frame.sources.items()}
        else:
            states = {}
        frame, outputs = batch.frame, session.run(batch.feed | states, batch.names[0])
        yield _arrays(dict(outputs), batch.trim)


def float_runner(model: ir.Model) -> Callable[[Arrays, str], Arrays]:
    """Return `run(feed, sample name)`, which loads the model only when it is first called."""
    session = functools.cache(lambda: Session(repeatable(model)))
    return lambda feed, name: session().run(feed, name)


def _arrays(results: Arrays, trim: Callable[[np.ndarray], np.ndarray]) -> Arrays:
    for name, result in list(results.items()):
        if isinstance(result, list):  # An ONNX sequence: name each of its tensors.
            results |= {f"{name}[{position}]": part for position, part in enumerate(result)}
    return {name: trim(result) for name, result in results.items() if is_numeric(result)}


def is_numeric(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.dtype != object


def tapped(model: ir.Model, tensors: Sequence[str]) -> ir.Model:
    """A copy of the model whose outputs are these tensors."""
    copy = model.clone()
    values = edit.values_of(copy.graph)
    copy.graph.outputs[:] = [values[name] for name in dict.fromkeys(tensors)]
    return copy
