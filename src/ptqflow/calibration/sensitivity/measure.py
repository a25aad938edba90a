"""Measure each activation's and each weight's sensitivity, on a few samples.

The outputs are multiplied by random signs and summed (Hutchinson's estimator), each output or part
of one over its own size. So a single backward pass for each sample serves all tensors and outputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.sensitivity.backward import Backward, random_signs
from ptqflow.calibration.sensitivity.constants import RoundedConstants
from ptqflow.calibration.sensitivity.outputs import Gains, with_traces
from ptqflow.calibration.sensitivity.windows import Windows
from ptqflow.core.quant_params import dynamic_qparams
from ptqflow.core.sensitivity import Sensitivities, Sensitivity
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.decisions import decided_on, predicted_lengths
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.origins import SUFFIX, with_origins
from ptqflow.runtime.draws import repeatable
from ptqflow.runtime.observe import MEMORY_BUDGET, accumulate, tapped
from ptqflow.runtime.session import Session
from ptqflow.utils.parallel import cores, ordered_map, single_threaded_blas
from ptqflow.utils.progress import progress

# Large tensors average well within one sample, so the number of samples follows the model's size.
ELEMENTS = 50_000_000
# An output of one or two scores takes more: it is sensitive on the few samples that are in doubt.
OUTPUT_ELEMENTS = 32
MIN_SAMPLES, MAX_SAMPLES = 6, 32
# Its square must fit float32.
MAX_GRADIENT = 1e18
# A changed length ruins a sample. Its chance grows with the errors and not with their squares, so
# it is priced as it stands where this share of the samples changes.
CHANGED_LENGTHS = 1e-3


def measure_sensitivities(
    model: ir.Model, samples: Samples, sizes: Mapping[str, float], providers: Sequence[str]
) -> Sensitivities:
    """`sizes` has each float tensor's elements in one run."""
    if not layers_of(model.graph) and not constants_of(model.graph):
        return Sensitivities({}, {}, {})
    chosen = probed_samples(model.graph, samples, sizes)
    traced, joined = with_origins(model)
    names = [*edit.values_of(model.graph), *(name + SUFFIX for name in joined)]
    session = Session(repeatable(tapped(traced, names)), providers, is_tapped=True)
    # What a decision is taken on counts as an output, since no gradient leads back from an index.
    ends = list(dict.fromkeys(map(edit.name, (*model.graph.outputs, *decided_on(model.graph)))))
    backward, layers = Backward(model), {layer.output: layer for layer in layers_of(model.graph)}
    lengths, rounded = list(map(edit.name, predicted_lengths(model.graph))), RoundedConstants(model)
    sharing = {layer.node for layer in layers.values() if edit.only_consumer(layer.input) is None}
    matmuls = {node for node in model.graph if edit.kind(node) == "MatMul"}

    def forward(index: int) -> dict[str, Any]:
        return session.run(chosen[index].feed, chosen[index].names[0])

    def outputs(index: int) -> dict[str, Any]:
        return with_traces(forward(index), ends)

    def measure(index: int) -> dict[tuple[str, str], Any]:
        tensors, random = forward(index), np.random.default_rng(index)
        seeds = {
            n: random_signs(random, gain.shape) * gain for n, gain in gains.of(tensors).items()
        }
        for name in lengths:
            values = tensors[name]
            gain = np.float32(np.sqrt(2 / np.pi * values.size / CHANGED_LENGTHS / len(chosen)))
            seeds[name] = seeds.get(name, 0) + random_signs(random, values.shape) * gain
        found: dict[tuple[str, str], Any] = {}
        for value, gradient, consumer in backward.gradients(tensors, seeds, index):
            values, name = tensors[edit.name(value)], edit.name(value)
            if not isinstance(values, np.ndarray) or (consumer and consumer not in sharing):
                continue
            power = np.asarray(np.clip(gradient, -MAX_GRADIENT, MAX_GRADIENT))
            power *= power
            key = ("inputs", edit.name(consumer)) if consumer else ("activations", name)
            coherence = 1.0
            if (consumer or edit.only_consumer(value)) in matmuls:
                coherence = _coherence(values, gradient, edit.kind(value.producer()) == "Softmax")
            found[key] = Sensitivity.of(values, power).times(coherence)
            if not consumer and value.producer() in rounded.constants:
                key = "constants", edit.name(edit.producer(value))
                found[key] = found.get(key, 0.0) + rounded.noise(value, tensors, power)
            if not consumer and (layer := layers.get(value)):
                x = tensors.get(edit.name(layer.input), edit.constant(layer.input))
                found["weights", layer.name] = _of_weights(layer, np.asarray(x), power)
        return found

    workers, runs = workers_for(sizes), range(len(chosen))
    with single_threaded_blas():
        gains = Gains(ends, joined, list(ordered_map(outputs, runs, workers)))
        totals = accumulate(progress(ordered_map(measure, runs, workers), "Sensitivity", len(runs)))
    kinds = ("activations", "inputs", "weights", "constants")
    return Sensitivities(*({n: s for (k, n), s in totals.items() if k == kind} for kind in kinds))


def probed_samples(graph: ir.Graph, samples: Samples, sizes: Mapping[str, float]) -> Samples:
    given = sum(sizes.get(edit.name(value), 0) for value in graph.outputs)
    wanted = max(ELEMENTS / max(sum(sizes.values()), 1), OUTPUT_ELEMENTS / given if given else 0)
    return samples.at_most(int(np.clip(wanted, MIN_SAMPLES, MAX_SAMPLES)))


def workers_for(sizes: Mapping[str, float]) -> int:
    return int(np.clip(MEMORY_BUDGET / (4 * sum(sizes.values()) + 1), 1, cores()))


def _coherence(x: np.ndarray, gradient: np.ndarray, by_row: bool) -> float:
    """How many times a channel's errors, summed over the tokens, outweigh independent ones.

    Under a grid that outliers set, a small channel rounds the same way in every token. And the many
    small weights in a row of attention all round down, so those are summed `by_row`.
    """
    if not x.size or not np.isfinite(x).all():
        return 1.0
    effects = (
        ((dynamic_qparams(x).fake_quantize(x) - x) * gradient)
        .reshape(-1, x.shape[-1])
        .astype(np.float64)
    )
    independent = np.vdot(effects, effects)
    together = np.square(effects.sum(int(by_row))).sum()
    return float(together / independent) if 0 < independent < np.inf else 1.0


def _of_weights(layer: Layer, x: np.ndarray, power: np.ndarray) -> np.ndarray:
    """Each position adds its squared gradient times the squared norm of what it reads."""
    if not power.size or not x.size:
        return np.zeros(layer.channels)
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.square(x)
        if not layer.is_plain:
            inputs = layer.fan_in / np.prod(edit.attribute(layer.node, "strides", 1))
            found = np.full(layer.channels, power.sum() * squares.mean() * inputs / layer.channels)
        elif not layer.is_conv:
            found = squares.sum(-1).reshape(-1) @ power.reshape(-1, layer.channels)
        else:
            windows = Windows(layer.node, layer.shape[2:], x.shape, power.shape[2:])
            by_group = squares.reshape(len(x), layer.groups, -1, *x.shape[2:]).sum(2)
            norms = np.reshape(
                sum(windows.taps(windows.padded(by_group))), (len(x), layer.groups, -1, 1)
            )
            found = (power.reshape(*norms.shape[:2], -1, norms.shape[2]) @ norms).sum(0)
    return np.nan_to_num(found.reshape(-1).astype(np.float64), False, 0, 1e30)
