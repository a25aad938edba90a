"""How much of the noise that slopes predict really shows.

A slope holds for tiny errors. Where attention is on the edge between two tokens it is huge, but an
error as large as rounding's runs past that edge, and does far less than the slope promised. So the
layers' results get random errors of the size for which the slopes predict a given noise, and the
outputs show what comes of them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.sensitivity.backward import random_signs
from ptqflow.calibration.sensitivity.measure import probed_samples, workers_for
from ptqflow.calibration.sensitivity.outputs import Gains, signals, with_traces
from ptqflow.core.sensitivity import Sensitivities
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.decisions import decided_on, predicted_lengths
from ptqflow.graph.layer import layers_of
from ptqflow.graph.origins import SUFFIX, with_origins
from ptqflow.runtime.draws import START, first_draw, repeatable
from ptqflow.runtime.observe import tapped
from ptqflow.runtime.session import Session
from ptqflow.utils.errors import InputError
from ptqflow.utils.parallel import ordered_map

# 25 dB. Under this noise a trial's own scatter, of about 2 dB, is more than it would find.
MIN_NOISE = 10**-2.5
# Of a value, so that none changes its sign.
MAX_ERROR = 1 / 8
SHAPE = "/ptqflow.shape"

Shapes = dict[str, tuple[int, ...]]


def saturation_factor(
    model: ir.Model,
    sensitivities: Sensitivities,
    samples: Samples,
    sizes: Mapping[str, float],
    noise: float,
) -> float:
    """At most 1, as it is where a changed pick or length would outweigh all else."""
    graph, measured = model.graph, sensitivities.activations
    if noise < MIN_NOISE or decided_on(graph) or predicted_lengths(graph):
        return 1.0
    inner = (layer.output for layer in layers_of(graph) if not layer.output.is_graph_output())
    names = [name for name in map(edit.name, inner) if name in measured]
    if not 0 < (slope := sum(measured[name].of_relative_error(1) for name in names)) < math.inf:
        return 1.0
    error = min(math.sqrt(noise / slope), MAX_ERROR)
    chosen = probed_samples(graph, samples, sizes)
    shown = _noise_of_errors(model, names, error, chosen, workers_for(sizes))
    return min(shown / (slope * error**2), 1.0) if 0 < shown < math.inf else 1.0


def _noise_of_errors(
    model: ir.Model, names: list[str], error: float, samples: Samples, workers: int
) -> float:
    """With each value of these tensors that much too large or too small, at random."""
    ends = [edit.name(value) for value in model.graph.outputs if not value.is_initializer()]
    traced, joined = with_origins(model)
    trial = tapped(traced, [*ends, *(name + SUFFIX for name in joined)])
    ports = _multiplied(trial, names)
    session = Session(repeatable(trial))

    def run(index: int, factors: Mapping[str, np.ndarray]) -> dict[str, Any]:
        # The draws follow the sample alone, so that both runs get the same.
        feed = samples[index].feed
        start = {START: first_draw(feed)} if session.draws else {}
        return session.run(feed | start | {ports[name]: factors[name] for name in names})

    def both(index: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        exact = run(index, dict.fromkeys(names, np.ones((), np.float32)))
        shapes, exact = {n: tuple(exact[n + SHAPE]) for n in names}, with_traces(exact, ends)
        return exact, signals(run(index, _factors(shapes, error, index)), ends)

    try:
        pairs = list(ordered_map(both, range(len(samples)), workers))
    except InputError:
        # The errors changed a branch or a length that the rest of the graph cannot take.
        return math.inf
    gains, total = Gains(ends, joined, [exact for exact, _ in pairs]), 0.0
    for exact, given in pairs:
        wanted = signals(exact, ends)
        for name, gain in gains.of(exact).items():
            if given[name].shape != wanted[name].shape:
                return math.inf
            total += np.square(gain * (given[name] - wanted[name]), dtype=np.float64).sum()
    return float(total)


def _multiplied(model: ir.Model, names: list[str]) -> dict[str, str]:
    """Have the readers of each tensor get it times a new input, and give those inputs' names.

    Each tensor's shape becomes the output NAME + SHAPE.
    """
    editor, values, ports = edit.Editor(model), edit.values_of(model.graph), {}
    for name in names:
        port = ir.val(editor.fresh(f"{name}_factors"), ir.DataType.FLOAT)
        model.graph.inputs.append(port)
        value, ports[name] = values[name], edit.name(port)
        product = ir.val(editor.fresh(f"{name}_disturbed"))
        for node, index in list(value.uses()):
            node.replace_input_with(index, product)
        node = ir.node("Mul", [value, port], outputs=[product], name=editor.fresh(f"{name}/Mul"))
        model.graph.insert_after(edit.producer(value), node)
        model.graph.outputs.append(editor.apply(None, "Shape", [value], name + SHAPE))
    return ports


def _factors(shapes: Shapes, error: float, seed: int) -> dict[str, np.ndarray]:
    """Each tensor's are a stretch of one array, which is quicker than drawing them all."""
    random, largest = np.random.default_rng(seed), max(map(math.prod, shapes.values()))
    pool = 1 + np.float32(error) * random_signs(random, (2 * largest,))
    starts = random.integers(largest + 1, size=len(shapes))
    return {
        name: pool[start : start + math.prod(shape)].reshape(shape)
        for (name, shape), start in zip(shapes.items(), starts, strict=True)
    }
