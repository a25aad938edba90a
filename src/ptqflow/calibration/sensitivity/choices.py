"""Weigh the scores behind a discrete choice, such as a router's, by the noise of a changed choice.

No gradient shows that noise. It is the chance that an error changes the choice, times the effect
on the outputs. Both are measured at once, by running the model with errors in the scores. Taking
y(+e) + y(-e) - 2 y(0) cancels their smooth effect on the outputs y, which the gradients cover.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.sensitivity.backward import Tensors
from ptqflow.calibration.sensitivity.outputs import OutputWeights, signals
from ptqflow.calibration.sensitivity.perturbed import PerturbedModel
from ptqflow.core.parts import MASK
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.decisions import choice_scores, downstream_of_rankings
from ptqflow.graph.feeding import scored_outputs
from ptqflow.runtime.observe import accumulate
from ptqflow.utils.errors import InputError
from ptqflow.utils.parallel import ordered_map

# A choice's chance of changing grows with |e|, and predicted noise with e^2. So the two can match
# at only one size of error. It is that of 8-bit rounding: this share of the scores' deviation.
MATCHED_ERROR = 1 / 100
# The errors that are put in are this many times larger, so that enough choices change.
AMPLIFICATION = 6


def choice_weights(
    model: ir.Model, samples: Samples, weighing: OutputWeights, runs: list[Tensors], workers: int
) -> dict[str, float]:
    """Return a weight w for each tensor of scores: an error e in it adds a noise of sum(w^2 e^2).

    `runs` has what `weighing` needs of each sample's float run.
    """
    # One run serves all the choices by one operator, such as the routers of every layer.
    groups = defaultdict(list)
    for value, node in choice_scores(model.graph).items():
        groups[edit.kind(node)].append(edit.name(value))
    # Rows that only change places in a ranking would count as a large error.
    ranked = downstream_of_rankings(model.graph)
    outputs = [
        edit.name(v) for v in scored_outputs(model.graph) if v.producer() and v not in ranked
    ]
    if not groups or not outputs:
        return {}
    names = [name for group in groups.values() for name in group]
    perturbed = PerturbedModel(model, [*outputs, *names], names, "Add")

    def measure(index: int) -> dict[str, np.ndarray]:
        """For each tensor of scores: its share of the noise, and its squared error."""
        feed, random = samples[index].feed, np.random.default_rng(index)
        exact, weights, sums = perturbed.run(feed, {}), weighing.of(runs[index], samples[index]), {}
        for group in groups.values():
            errors = {name: _errors_for(exact[name], random) for name in group}
            opposite = {name: -error for name, error in errors.items()}
            try:
                changed = perturbed.run(feed, errors), perturbed.run(feed, opposite)
            except InputError:  # A changed choice changed a size, and the model failed.
                continue
            three = [signals(run, outputs) for run in (exact, *changed)]
            noise = sum(_jump([run[name] for run in three], weights[name]) for name in three[0])
            for name, error in errors.items():
                sums[name] = np.array([noise / len(group), np.square(error, dtype=float).sum()])
        return sums

    totals = accumulate(ordered_map(measure, range(len(samples)), workers))
    # Without the amplification, the noise is that many times less, and e^2 its square less.
    return {
        name: float(np.sqrt(AMPLIFICATION * noise / squared_error))
        for name, (noise, squared_error) in totals.items()
        if noise > 0 and squared_error > 0
    }


def _errors_for(scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
    real = scores[np.isfinite(scores) & (scores > MASK)].astype(np.float64)
    # A single score has no deviation, so its magnitude stands in.
    deviation = real.std() or np.abs(real).max() if real.size else 0
    size = AMPLIFICATION * MATCHED_ERROR * deviation
    return np.asarray(size * random.standard_normal(scores.shape), np.float32)


def _jump(outputs: list[np.ndarray], weights: np.ndarray) -> float:
    """The noise of changed choices in one run. An output whose shape changed is not compared."""
    exact, raised, lowered = outputs
    if not exact.shape == raised.shape == lowered.shape == weights.shape:
        return 0.0
    return float(np.square(weights * (raised + lowered - 2 * exact), dtype=np.float64).sum() / 2)
