"""Measure each activation's and each weight's sensitivity, on a few samples.

The outputs are multiplied by random signs and summed (Hutchinson's estimator), each output or part
of one over its own size. So a single backward pass for each sample serves all tensors and outputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.base.parallel import cores, ordered_map, single_threaded_blas
from ptqflow.base.progress import progress
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.decisions import decided_on
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.lengths import predicted_lengths
from ptqflow.graph.origins import SUFFIX, with_origins
from ptqflow.numerics.grid import dynamic_grid
from ptqflow.numerics.parts import MASK, Origins, part_of_each_origin, sums_by_origin
from ptqflow.numerics.sensitivity import Sensitivities, Sensitivity
from ptqflow.runtime.draws import repeatable
from ptqflow.runtime.observe import MEMORY_BUDGET, accumulate, tapped
from ptqflow.runtime.session import Session
from ptqflow.sensitivity.backward import Backward, flat, random_signs
from ptqflow.sensitivity.constants import RoundedConstants
from ptqflow.sensitivity.windows import Windows

# Large tensors average well within one sample, so the number of samples follows the model's size.
ELEMENTS = 50_000_000
# An output of one or two scores takes more: it is sensitive on the few samples that are in doubt.
OUTPUT_ELEMENTS = 32
FEWEST_SAMPLES, MOST_SAMPLES = 6, 32
# Its square must fit float32.
LARGEST_GRADIENT = 1e18
# A changed length ruins a sample. Its chance grows with the errors and not with their squares, so
# it is priced as it stands where this share of the samples changes.
CHANGED_LENGTHS = 1e-3


def measure_sensitivities(
    model: ir.Model, samples: Samples, sizes: Mapping[str, float], providers: Sequence[str]
) -> Sensitivities:
    """`sizes` has each float tensor's elements in one run."""
    if not layers_of(model.graph) and not constants_of(model.graph):
        return Sensitivities({}, {}, {})
    elements = sum(sizes.values())
    given = sum(sizes.get(edit.name(value), 0) for value in model.graph.outputs)
    wanted = max(ELEMENTS / max(elements, 1), OUTPUT_ELEMENTS / given if given else 0)
    chosen = samples.at_most(int(np.clip(wanted, FEWEST_SAMPLES, MOST_SAMPLES)))
    traced, joined = with_origins(model)
    names = [*edit.values_of(model.graph), *(name + SUFFIX for name in joined)]
    session = Session(repeatable(tapped(traced, names)), providers)
    # What a decision is taken on counts as an output, since no gradient leads back from an index.
    ends = list(dict.fromkeys(map(edit.name, (*model.graph.outputs, *decided_on(model.graph)))))
    backward, layers = Backward(model), {layer.output: layer for layer in layers_of(model.graph)}
    lengths, rounded = list(map(edit.name, predicted_lengths(model.graph))), RoundedConstants(model)
    sharing = {layer.node for layer in layers.values() if edit.only_consumer(layer.input) is None}
    matmuls = {node for node in model.graph if edit.kind(node) == "MatMul"}

    def forward(index: int) -> dict[str, Any]:
        return session.run(chosen[index].feed, chosen[index].names[0])

    def outputs(index: int) -> dict[str, np.ndarray]:
        tensors = forward(index)
        return _signals(tensors, ends) | {n + SUFFIX: tensors[n + SUFFIX] for n in joined}

    def measure(index: int) -> dict[tuple[str, str], Any]:
        tensors, random, seeds = forward(index), np.random.default_rng(index), {}
        for name, values in _signals(tensors, ends).items():
            places = origins.of(name, values, tensors.get(name + SUFFIX))
            gain = gains[name][0 if places is None else places] * (values == _joined(tensors[name]))
            seeds[name] = random_signs(random, values.shape) * gain
        for name in lengths:
            values = tensors[name]
            gain = np.float32(np.sqrt(2 / np.pi * values.size / CHANGED_LENGTHS / len(chosen)))
            seeds[name] = seeds.get(name, 0) + random_signs(random, values.shape) * gain
        found: dict[tuple[str, str], Any] = {}
        for value, gradient, consumer in backward.gradients(tensors, seeds, index):
            values, name = tensors[edit.name(value)], edit.name(value)
            if not isinstance(values, np.ndarray) or (consumer and consumer not in sharing):
                continue
            power = np.square(np.clip(gradient, -LARGEST_GRADIENT, LARGEST_GRADIENT))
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

    workers, runs = int(np.clip(MEMORY_BUDGET / (4 * elements + 1), 1, cores())), range(len(chosen))
    with single_threaded_blas():
        origins, gains = _weigh_outputs(joined, list(ordered_map(outputs, runs, workers)))
        totals = accumulate(progress(ordered_map(measure, runs, workers), "Sensitivity", len(runs)))
    kinds = ("activations", "inputs", "weights", "constants")
    return Sensitivities(*({n: s for (k, n), s in totals.items() if k == kind} for kind in kinds))


def _joined(tensor: Any) -> np.ndarray:
    return flat(tensor) if isinstance(tensor, list) else np.asarray(tensor)


def _signals(tensors: Mapping[str, Any], names: list[str]) -> dict[str, np.ndarray]:
    """The float tensors among these, with 0 for a mask or what is not finite."""
    arrays = {name: _joined(tensors[name]) for name in names if name in tensors}
    return {
        name: np.where(np.isfinite(array) & (array > MASK), array, 0)
        for name, array in arrays.items()
        if array.dtype.kind == "f"
    }


def _weigh_outputs(
    joined: dict[str, list[str]], runs: list[dict[str, np.ndarray]]
) -> tuple[Origins, dict[str, np.ndarray]]:
    names = [name for name in runs[0] if not name.endswith(SUFFIX)]
    origins, totals = Origins(joined, [{n: run[n] for n in names} for run in runs]), {}
    for name in names:
        places = (origins.of(name, run[name], run.get(name + SUFFIX)) for run in runs)
        sums = (
            sums_by_origin(r[name], p, origins.count(name))
            for r, p in zip(runs, places, strict=True)
        )
        totals[name] = np.sum(list(sums), 0)
    gains = {name: _gains(sums) for name, sums in totals.items()}
    # The worst part's noise lies between the mean and the sum of all: take their geometric mean.
    parts = sum(len(set(gain[gain > 0])) for gain in gains.values())
    return origins, {name: gain / max(parts, 1) ** 0.25 for name, gain in gains.items()}


def _gains(sums: np.ndarray) -> np.ndarray:
    """For each origin, one over the root of its part's power."""
    parts = part_of_each_origin(sums)
    power = np.bincount(parts, sums[0])[parts]
    return np.where(power > 0, 1 / np.sqrt(np.maximum(power, 1e-60)), 0).astype(np.float32)


def _coherence(x: np.ndarray, gradient: np.ndarray, by_row: bool) -> float:
    """How many times a channel's errors, summed over the tokens, outweigh independent ones.

    Under a grid that outliers set, a small channel rounds the same way in every token. And the many
    small weights in a row of attention all round down, so those are summed `by_row`.
    """
    if not x.size or not np.isfinite(x).all():
        return 1.0
    effects = ((dynamic_grid(x).snap(x) - x) * gradient).reshape(-1, x.shape[-1]).astype(np.float64)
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
