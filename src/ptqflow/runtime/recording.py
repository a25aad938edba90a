"""The inputs that really reach the body of an If, Loop or Scan."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Batch, Samples
from ptqflow.graph import edit
from ptqflow.graph.subgraphs import Subgraph
from ptqflow.runtime.draws import repeatable
from ptqflow.runtime.observe import tapped
from ptqflow.runtime.session import Session
from ptqflow.utils.progress import progress

# Of a loop's iterations over all samples, about this many are kept, and of each run at least these.
MAX_ITERATIONS, MIN_OF_A_RUN = 512, 4

# From the values of a body's own inputs to those of its outputs.
Step = Callable[[list[Any]], list[Any]]


class Reached(NamedTuple):
    # None if a sequence is among its inputs, which samples cannot hold.
    samples: Samples | None
    # How many times it ran, for each run of the graph around it.
    runs: float


def inputs_reaching(model: ir.Model, subgraph: Subgraph, samples: Samples) -> Reached:
    node, lifted, count = subgraph.node, subgraph.lifted(model), 0
    if any(isinstance(value.type, ir.SequenceType) for value in lifted.graph.inputs):
        return Reached(None, 1.0)
    names = list(map(edit.name, lifted.graph.inputs))
    needed = [edit.name(v) for v in (*edit.activations(node), *subgraph.captured)]
    outer = Session(repeatable(tapped(model, needed))) if needed else None
    inner: list[Session] = []
    has_sequences = False

    def batches(batch: Batch) -> Iterator[Batch]:
        nonlocal count, has_sequences
        tensors = outer.run(batch.feed, batch.names[0]) if outer else {}
        has_sequences |= not all(isinstance(t, np.ndarray) for t in tensors.values())
        given = [tensors.get(edit.name(v), edit.constant(v)) if v else None for v in node.inputs]
        captured = [tensors[edit.name(value)] for value in subgraph.captured]

        def feed(own: list[Any]) -> dict[str, np.ndarray]:
            return dict(zip(names, (*own, *captured), strict=True))

        def step(own: list[Any]) -> list[Any]:
            if not inner:
                inner.append(Session(repeatable(typed(lifted, feed(own), keep_shapes=False))))
            results = inner[0].run(feed(own), batch.names[0])
            return [results[edit.name(value)] for value in lifted.graph.outputs]

        runs = () if has_sequences else ITERATIONS[node.op_type](subgraph, given, step)
        kept, total = _evenly(iter(runs), max(MAX_ITERATIONS // len(samples), MIN_OF_A_RUN))
        count += total
        return (Batch(feed(own), batch.names[:1], [None]) for own in kept)

    found = Samples.write(b for batch in progress(samples, "Tracing") for b in batches(batch))
    return Reached(None, 1.0) if has_sequences else Reached(found, count / len(samples))


def typed(model: ir.Model, feed: dict[str, np.ndarray], keep_shapes: bool) -> ir.Model:
    """A copy whose inputs have the types of these arrays, which a body need not declare."""
    copy = model.clone()
    for value in copy.graph.inputs:
        if (array := feed.get(edit.name(value))) is not None:
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            value.shape = value.shape if keep_shapes else ir.Shape([None] * array.ndim)
    for value in () if keep_shapes else (v for node in copy.graph for v in node.outputs):
        value.shape = None
    return copy


def _branch(subgraph: Subgraph, given: list[Any], _: Step) -> Iterator[list[Any]]:
    if bool(given[0].item()) == (subgraph.attribute == "then_branch"):
        yield []


def _loop(subgraph: Subgraph, given: list[Any], step: Step) -> Iterator[list[Any]]:
    trips, condition, *carried = given
    shapes = [(1,) * len(value.shape or ()) for value in list(subgraph.graph.inputs)[:2]]
    goes_on = True if condition is None else bool(condition.item())
    for number in itertools.count() if trips is None else range(trips.item()):
        if not goes_on:
            return
        own = [np.full(shapes[0], number, np.int64), np.full(shapes[1], True), *carried]
        yield own
        again, *carried = step(own)[: 1 + len(carried)]
        goes_on = bool(again.item())


def _scan(subgraph: Subgraph, given: list[Any], step: Step) -> Iterator[list[Any]]:
    count = edit.attribute(subgraph.node, "num_scan_inputs")
    axes, backwards = (
        edit.attribute(subgraph.node, f"scan_input_{key}", [0] * count)
        for key in ("axes", "directions")
    )
    states = given[:-count]
    scanned = [
        np.moveaxis(array, axis, 0)[:: -1 if is_reversed else 1]
        for array, axis, is_reversed in zip(given[-count:], axes, backwards, strict=True)
    ]
    for elements in zip(*scanned, strict=True):
        own = [*states, *(np.array(element, order="C") for element in elements)]
        yield own
        states = step(own)[: len(states)]


ITERATIONS = {"If": _branch, "Loop": _loop, "Scan": _scan}


def _evenly(runs: Iterator[list[Any]], most: int) -> tuple[list[list[Any]], int]:
    """At most that many, spread over a number that is known only at the end, and that number."""
    kept, stride, total = list[list[Any]](), 1, 0
    for total, run in enumerate(runs, 1):
        if (total - 1) % stride == 0:
            kept.append(run)
        if len(kept) > most:
            kept, stride = kept[::2], 2 * stride
    return kept, total
