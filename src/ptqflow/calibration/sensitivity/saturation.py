"""Correct the predicted noise of a model whose errors are too large for gradients to describe.

Gradients hold for tiny errors. Where attention is about to flip between two tokens the gradient is
huge, but the effect of a real rounding error saturates. So this injects random errors into the
layers' outputs, sized so that the gradients predict a given noise, and measures the real noise.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.sensitivity.backward import random_signs
from ptqflow.calibration.sensitivity.measure import sensitivity_samples
from ptqflow.calibration.sensitivity.outputs import OutputWeights, outputs_and_origins, signals
from ptqflow.core.sensitivity import Sensitivities
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.decisions import decided_on, predicted_lengths
from ptqflow.graph.layer import layers_of
from ptqflow.graph.origins import SUFFIX, with_origins
from ptqflow.runtime.draws import START, first_draw, repeatable
from ptqflow.runtime.observe import tapped, worker_count
from ptqflow.runtime.session import Session
from ptqflow.utils.errors import InputError
from ptqflow.utils.parallel import ordered_map

# 25 dB. With less noise, the correction is smaller than the measurement's scatter of about 2 dB.
MIN_NOISE = 10**-2.5
# The largest relative error to inject. It is well under 1, so that no value changes its sign.
MAX_ERROR = 1 / 8
SHAPE_SUFFIX = "/ptqflow.shape"


def saturation_factor(
    model: ir.Model,
    sensitivities: Sensitivities,
    samples: Samples,
    sizes: Mapping[str, float],
    noise: float,
) -> float:
    """The real noise over the predicted `noise`, at most 1. It is 1 if it cannot be measured."""
    graph, activations = model.graph, sensitivities.activations
    # One changed decision or length would outweigh all the other errors.
    if noise < MIN_NOISE or decided_on(graph) or predicted_lengths(graph):
        return 1.0
    inner = (layer.output for layer in layers_of(graph) if not layer.output.is_graph_output())
    names = [name for name in map(edit.name, inner) if name in activations]
    noise_per_variance = sum(activations[name].of_relative_error(1) for name in names)
    if not 0 < noise_per_variance < math.inf:
        return 1.0
    error = min(math.sqrt(noise / noise_per_variance), MAX_ERROR)
    samples = sensitivity_samples(graph, samples, sizes)
    real = _measure_noise(model, names, error, samples, worker_count(4 * sum(sizes.values())))
    return min(real / (noise_per_variance * error**2), 1.0) if 0 < real < math.inf else 1.0


def _measure_noise(
    model: ir.Model, names: list[str], error: float, samples: Samples, workers: int
) -> float:
    """The outputs' noise when each value of the tensors `names` is multiplied by 1 +- error."""
    outputs = [edit.name(value) for value in model.graph.outputs if not value.is_initializer()]
    traced, joined = with_origins(model)
    perturbable = tapped(traced, [*outputs, *(name + SUFFIX for name in joined)])
    factor_inputs = _add_factor_inputs(perturbable, names)
    session = Session(repeatable(perturbable))

    def run(index: int, factors: Mapping[str, np.ndarray]) -> dict[str, Any]:
        # A model's random numbers must not depend on the factors, or the two runs would differ.
        feed = samples[index].feed
        start = {START: first_draw(feed)} if session.draws else {}
        return session.run(feed | start | {factor_inputs[name]: factors[name] for name in names})

    def exact_and_perturbed(index: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        exact = run(index, dict.fromkeys(names, np.ones((), np.float32)))
        shapes = {name: tuple(exact[name + SHAPE_SUFFIX]) for name in names}
        perturbed = run(index, _random_factors(shapes, error, index))
        return outputs_and_origins(exact, outputs), signals(perturbed, outputs)

    try:
        pairs = list(ordered_map(exact_and_perturbed, range(len(samples)), workers))
    except InputError:  # The errors changed a branch or a length, and the model failed.
        return math.inf
    weights, total = OutputWeights(outputs, joined, [exact for exact, _ in pairs]), 0.0
    for exact, perturbed in pairs:
        reference = signals(exact, outputs)
        for name, weight in weights.of(exact).items():
            if perturbed[name].shape != reference[name].shape:
                return math.inf
            total += np.square(weight * (perturbed[name] - reference[name]), dtype=np.float64).sum()
    return float(total)


def _add_factor_inputs(model: ir.Model, names: list[str]) -> dict[str, str]:
    """Multiply each tensor by a new input, and output its shape. Returns the new inputs' names."""
    editor, values, inputs = edit.Editor(model), edit.values_of(model.graph), {}
    for name in names:
        factors = ir.val(editor.fresh(f"{name}_factors"), ir.DataType.FLOAT)
        model.graph.inputs.append(factors)
        value, inputs[name] = values[name], edit.name(factors)
        product = ir.val(editor.fresh(f"{name}_perturbed"))
        for node, index in list(value.uses()):
            node.replace_input_with(index, product)
        node = ir.node("Mul", [value, factors], outputs=[product], name=editor.fresh(f"{name}/Mul"))
        model.graph.insert_after(edit.producer(value), node)
        model.graph.outputs.append(editor.apply(None, "Shape", [value], name + SHAPE_SUFFIX))
    return inputs


def _random_factors(
    shapes: dict[str, tuple[int, ...]], error: float, seed: int
) -> dict[str, np.ndarray]:
    """Slice all tensors' factors from one random array, which is faster than drawing each."""
    random, largest = np.random.default_rng(seed), max(map(math.prod, shapes.values()))
    pool = 1 + np.float32(error) * random_signs(random, (2 * largest,))
    starts = random.integers(largest + 1, size=len(shapes))
    return {
        name: pool[start : start + math.prod(shape)].reshape(shape)
        for (name, shape), start in zip(shapes.items(), starts, strict=True)
    }
