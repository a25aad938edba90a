"""Correct the predicted noise of a model whose errors are too large for gradients to describe.

Gradients hold for tiny errors. Where attention is about to flip between two tokens the gradient is
huge, but the effect of a real rounding error saturates. So this injects random errors into the
layers' outputs, sized so that the gradients predict a given noise, and measures the real noise.
"""

import math

import numpy as np

from ptqflow.calibration.result import Calibration
from ptqflow.calibration.sensitivity.backward import Tensors, random_signs
from ptqflow.calibration.sensitivity.measure import samples_and_workers
from ptqflow.calibration.sensitivity.outputs import OutputWeights, outputs_and_origins, signals
from ptqflow.calibration.sensitivity.perturbed import SHAPE, PerturbedModel
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.decisions import decided_on, predicted_lengths
from ptqflow.graph.feeding import scored_outputs
from ptqflow.graph.layer import layers_of
from ptqflow.graph.origins import SUFFIX, with_origins
from ptqflow.utils.errors import InputError
from ptqflow.utils.parallel import ordered_map

# The least noise that is corrected: an SQNR of 25 dB. The measurement varies by 2 dB, which would
# outweigh the correction of a smaller noise.
MIN_NOISE = 10**-2.5
# The largest relative error to inject. It is well under 1, so that no value changes its sign.
MAX_ERROR = 1 / 8


def saturation_factor(calibration: Calibration, samples: Samples, noise: float) -> float:
    """Return measured noise / predicted noise, capped at 1. Return 1 if it cannot be measured."""
    assert calibration.sensitivities is not None
    graph, activations = calibration.model.graph, calibration.sensitivities.activations
    # Skip models where an error can change a TopK's choice or a length: that would dwarf the noise.
    if noise < MIN_NOISE or decided_on(graph) or predicted_lengths(graph):
        return 1.0
    inner = (layer.output for layer in layers_of(graph) if not layer.output.is_graph_output())
    names = [name for name in map(edit.name, inner) if name in activations]
    noise_per_variance = sum(activations[name].of_relative_error(1) for name in names)
    if not 0 < noise_per_variance < math.inf:
        return 1.0
    error = min(math.sqrt(noise / noise_per_variance), MAX_ERROR)
    real = _measure_noise(calibration, names, error, samples)
    return min(real / (noise_per_variance * error**2), 1.0) if 0 < real < math.inf else 1.0


def _measure_noise(start: Calibration, names: list[str], error: float, samples: Samples) -> float:
    """The outputs' noise when each value of the tensors `names` is multiplied by 1 +- error."""
    samples, workers = samples_and_workers(start, samples)
    outputs = [edit.name(v) for v in scored_outputs(start.model.graph) if not v.is_initializer()]
    traced, joined = with_origins(start.model)
    model = PerturbedModel(traced, [*outputs, *(name + SUFFIX for name in joined)], names, "Mul")

    def exact_and_perturbed(index: int) -> tuple[Tensors, Tensors]:
        exact = model.run(feed := samples[index].feed, {})
        shapes = {name: tuple(exact[name + SHAPE]) for name in names}
        perturbed = model.run(feed, _random_factors(shapes, error, index))
        return outputs_and_origins(exact, outputs), signals(perturbed, outputs)

    try:
        pairs = list(ordered_map(exact_and_perturbed, range(len(samples)), workers))
    except InputError:  # The errors changed a branch or a length, and the model failed.
        return math.inf
    weights, total = OutputWeights(outputs, joined, [exact for exact, _ in pairs], samples), 0.0
    for (exact, perturbed), batch in zip(pairs, samples, strict=True):
        reference = signals(exact, outputs)
        for name, weight in weights.of(exact, batch).items():
            if perturbed[name].shape != reference[name].shape:
                return math.inf
            total += np.square(weight * (perturbed[name] - reference[name]), dtype=np.float64).sum()
    return float(total)


def _random_factors(shapes: Tensors, error: float, seed: int) -> dict[str, np.ndarray]:
    """Slice all tensors' factors from one random array, which is faster than drawing each."""
    random, largest = np.random.default_rng(seed), max(map(math.prod, shapes.values()))
    pool = 1 + np.float32(error) * random_signs(random, (2 * largest,))
    tails = {name: pool[random.integers(largest + 1) :] for name in shapes}
    return {name: tails[name][: math.prod(shape)].reshape(shape) for name, shape in shapes.items()}
