"""Record the inputs that reach a subgraph of an If, Loop or Scan, as samples to calibrate it.

ONNX Runtime cannot output a subgraph's tensors, so the control flow is replayed here in Python.
"""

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

# MAX_ITERATIONS limits the loop iterations recorded over all samples, to bound calibration's time.
# Each sample may still record MIN_PER_RUN, so that late iterations are covered too.
MAX_ITERATIONS, MIN_PER_RUN = 512, 4

# Runs a subgraph once, from its declared inputs to its outputs. Outer tensors are already bound.
Step = Callable[[list[Any]], list[Any]]


class Reached(NamedTuple):
    # The recorded inputs. None if an input is an ONNX sequence, which `Samples` cannot store.
    samples: Samples | None
    # The subgraph's mean number of runs in one run of its parent graph.
    runs: float


def inputs_reaching(model: ir.Model, subgraph: Subgraph, samples: Samples) -> Reached:
    node, lifted, count = subgraph.node, subgraph.lifted(model), 0
    if any(isinstance(value.type, ir.SequenceType) for value in lifted.graph.inputs):
        return Reached(None, 1.0)
    names = list(map(edit.name, lifted.graph.inputs))
    needed = [edit.name(v) for v in (*edit.activations(node), *subgraph.captured)]
    outer = Session(repeatable(tapped(model, needed))) if needed else None
    inner, has_sequences = list[Session](), False

    def batches(batch: Batch) -> Iterator[Batch]:
        nonlocal count, has_sequences
        tensors = outer.run(batch.feed, batch.names[0]) if outer else {}
        has_sequences |= not all(isinstance(t, np.ndarray) for t in tensors.values())
        operands = [tensors.get(edit.name(v), edit.constant(v)) if v else None for v in node.inputs]
        captured = [tensors[edit.name(value)] for value in subgraph.captured]

        def feed(inputs: list[Any]) -> dict[str, np.ndarray]:
            return dict(zip(names, (*inputs, *captured), strict=True))

        def step(inputs: list[Any]) -> list[Any]:
            if not inner:
                inner.append(Session(repeatable(typed(lifted, feed(inputs), keep_shapes=False))))
            results = inner[0].run(feed(inputs), batch.names[0])
            return [results[edit.name(value)] for value in lifted.graph.outputs]

        runs = () if has_sequences else ITERATIONS[node.op_type](subgraph, operands, step)
        kept, total = _evenly(iter(runs), max(MAX_ITERATIONS // len(samples), MIN_PER_RUN))
        count += total
        return (Batch(feed(inputs), batch.names[:1], [None]) for inputs in kept)

    recorded = Samples.write(b for batch in progress(samples, "Tracing") for b in batches(batch))
    return Reached(None, 1.0) if has_sequences else Reached(recorded, count / len(samples))


def typed(model: ir.Model, feed: dict[str, np.ndarray], keep_shapes: bool) -> ir.Model:
    """Copy the model and give its inputs the types of `feed`, as a subgraph may declare none."""
    copy = model.clone()
    for value in copy.graph.inputs:
        if (array := feed.get(edit.name(value))) is not None:
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            value.shape = value.shape if keep_shapes else ir.Shape([None] * array.ndim)
    if not keep_shapes:
        for value in (output for node in copy.graph for output in node.outputs):
            value.shape = None
    return copy


def _branch(subgraph: Subgraph, operands: list[Any], _: Step) -> Iterator[list[Any]]:
    if bool(operands[0].item()) == (subgraph.attribute == "then_branch"):
        yield []


def _loop(subgraph: Subgraph, operands: list[Any], step: Step) -> Iterator[list[Any]]:
    trips, condition, *carried = operands
    shapes = [(1,) * len(value.shape or ()) for value in list(subgraph.graph.inputs)[:2]]
    continues = True if condition is None else bool(condition.item())
    for number in itertools.count() if trips is None else range(trips.item()):
        if not continues:
            return
        inputs = [np.full(shapes[0], number, np.int64), np.full(shapes[1], True), *carried]
        yield inputs
        again, *carried = step(inputs)[: 1 + len(carried)]
        continues = bool(again.item())


def _scan(subgraph: Subgraph, operands: list[Any], step: Step) -> Iterator[list[Any]]:
    count = edit.attribute(subgraph.node, "num_scan_inputs")
    axes = edit.attribute(subgraph.node, "scan_input_axes", [0] * count)
    backwards = edit.attribute(subgraph.node, "scan_input_directions", [0] * count)
    states = operands[:-count]
    scanned = [
        np.moveaxis(array, axis, 0)[:: -1 if is_reversed else 1]
        for array, axis, is_reversed in zip(operands[-count:], axes, backwards, strict=True)
    ]
    for elements in zip(*scanned, strict=True):
        inputs = [*states, *(np.array(element, order="C") for element in elements)]
        yield inputs
        states = step(inputs)[: len(states)]


# Each function takes the node's operands, and yields the subgraph's inputs for every iteration.
ITERATIONS = {"If": _branch, "Loop": _loop, "Scan": _scan}


def _evenly(runs: Iterator[list[Any]], limit: int) -> tuple[list[list[Any]], int]:
    """Keep up to `limit` evenly spaced runs from a stream of unknown length, and count them all."""
    kept, stride, total = list[list[Any]](), 1, 0
    for total, run in enumerate(runs, 1):
        if (total - 1) % stride == 0:
            kept.append(run)
        if len(kept) > limit:
            kept, stride = kept[::2], 2 * stride
    return kept, total
