"""Weigh a layer's positions by how much their errors reach the model's outputs.

A position's importance is the squared norm of the gradient at the layer's output, as in GuidedQuant
with one group (Kim et al., arXiv:2505.07004). Each sample's importances are scaled to a mean of 1.
Otherwise a few borderline samples would decide the fit, and it would overfit them.

A language model's errors count by the KL divergence that they cause, and other models' by SQNR.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.sensitivity.backward import Backward
from ptqflow.calibration.sensitivity.measure import MIN_SAMPLES
from ptqflow.calibration.sensitivity.seeds import Seeds
from ptqflow.graph import patches
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.refinement.references import References
from ptqflow.runtime.session import CPU
from ptqflow.utils.progress import progress


def measure_importance(model: ir.Model, references: References) -> dict[str, np.ndarray]:
    """For each layer, one figure for each position that `references` has recorded."""
    samples, backward = references.samples, Backward(model)
    seeds = Seeds(model, samples.at_most(MIN_SAMPLES), (CPU,), workers=1, by_divergence=True)
    layers = {layer.output: layer for layer in layers_of(model.graph) if layer.is_plain}
    parts: dict[str, list[np.ndarray]] = {layer.name: [] for layer in layers.values()}
    for index, batch in enumerate(progress(samples, "Weighing")):
        positions = {
            x.name: references.choose_positions(x, index, references.counts[x.name][index])
            for x in layers.values()
        }
        # A layer that no gradient reaches keeps equal weights.
        importance = {name: np.ones(len(chosen)) for name, chosen in positions.items()}
        for value, g, consumer in backward.gradients(*seeds.run(batch, index), index):
            if consumer is None and (layer := layers.get(value)):
                rows = patches.output_rows(layer, g, positions[layer.name])
                power = np.square(rows, dtype=np.float64).sum(1)
                if power.any():
                    importance[layer.name] = power / power.mean()
        for name, values in importance.items():
            parts[name].append(values)
    return {name: np.concatenate(values, dtype=np.float32) for name, values in parts.items()}
