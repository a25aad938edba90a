"""Look at a model's inner tensors, sample by sample."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, Self, TypeVar

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.graph import edit
from ptqflow.runtime.draws import repeatable
from ptqflow.runtime.session import CPU, Arithmetic, Session
from ptqflow.utils.parallel import cores, ordered_map
from ptqflow.utils.progress import progress

K = TypeVar("K")
R = TypeVar("R")
S = TypeVar("S", bound="Summable")

# How much the tensors of the samples in flight may take together.
MEMORY_BUDGET = 1_000_000_000


class Summable(Protocol):
    def __add__(self, other: Self) -> Self: ...


class Observer(Protocol):
    """Looks at tensors of its own, on some of the samples of another's pass."""

    tensors: list[str]
    samples: Samples

    def keep(self, index: int, arrays: Arrays) -> None: ...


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
    first = [_inner_tensors(session, samples[0])]
    size = sum(array.nbytes for array in first[0].values())
    workers = max(1, min(cores(), MEMORY_BUDGET // (size + 1)))

    def work(index: int) -> R:
        return summarize(index, _inner_tensors(session, samples[index]) if index else first.pop())

    yield from progress(ordered_map(work, range(len(samples)), workers), label, len(samples))


def accumulate(summaries: Iterable[dict[K, S]]) -> dict[K, S]:
    """Add up the batches' statistics, tensor by tensor."""
    totals: dict[K, S] = {}
    for summary in summaries:
        for name, entry in summary.items():
            totals[name] = totals[name] + entry if name in totals else entry
    return totals


def predict(
    model: ir.Model | Path,
    samples: Samples,
    arithmetic: Arithmetic = "native",
    label: str = "Running",
) -> Iterator[Arrays]:
    """The model's outputs for each batch. In a sequence it gets its own states back."""
    yield from outputs_of(Session(repeatable(model), arithmetic=arithmetic), samples, label)


def outputs_of(session: Session, samples: Samples, label: str) -> Iterator[Arrays]:
    """The same of a model that is loaded."""
    results = ordered_map(lambda index: _outputs(session, samples[index]), range(len(samples)))
    yield from progress(
        _streamed(session, samples) if samples.longest_sequence else results, label, len(samples)
    )


def _streamed(session: Session, samples: Samples) -> Iterator[Arrays]:
    frame, outputs, carried = None, Arrays(), Arrays()
    for batch in samples:
        if batch.frame and batch.frame.follows(frame):
            carried |= {name: outputs[source] for name, source in batch.frame.sources.items()}
        else:
            carried = {}
        frame, outputs = batch.frame, session.run(batch.feed | carried, batch.names[0])
        yield _arrays(dict(outputs), batch.trim)


def float_runner(model: ir.Model) -> Callable[[Arrays, str], Arrays]:
    """It loads the model only once it is called."""
    session = functools.cache(lambda: Session(repeatable(model)))
    return lambda feed, name: session().run(feed, name)


def _outputs(session: Session, batch: Batch) -> Arrays:
    return _arrays(session.run(batch.feed, batch.names[0]), batch.trim)


def _inner_tensors(session: Session, batch: Batch) -> Arrays:
    return _arrays(session.run(batch.feed, batch.names[0]), batch.without_repeats)


def _arrays(results: Arrays, trim: Callable[[np.ndarray], np.ndarray]) -> Arrays:
    for name, result in list(results.items()):
        if isinstance(result, list):  # A sequence.
            results |= {f"{name}[{position}]": part for position, part in enumerate(result)}
    return {name: trim(result) for name, result in results.items() if is_numeric(result)}


def is_numeric(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.dtype != object


def tapped(model: ir.Model, tensors: Sequence[str]) -> ir.Model:
    copy = model.clone()
    values = edit.values_of(copy.graph)
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(values[name] for name in dict.fromkeys(tensors))
    return copy
