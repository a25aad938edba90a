"""Start a backward pass: run the model, and choose the gradients at its outputs, called seeds.

A seed is a random sign times the weight of an error in that element.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import scipy

from ptqflow.calibration.sensitivity.backward import Tensors, finite_or_zero, random_signs
from ptqflow.calibration.sensitivity.choices import choice_weights
from ptqflow.calibration.sensitivity.outputs import OutputWeights, outputs_and_origins
from ptqflow.data.samples import Batch, Samples
from ptqflow.graph import edit
from ptqflow.graph.decisions import decided_on, predicted_lengths
from ptqflow.graph.feeding import TOKENS, scored_outputs
from ptqflow.graph.origins import SUFFIX, with_origins
from ptqflow.runtime.draws import repeatable
from ptqflow.runtime.observe import tapped
from ptqflow.runtime.session import Session
from ptqflow.tasks.language import MAX_TAGS
from ptqflow.utils.parallel import ordered_map

# Sets the noise of an error e in a predicted length, such as a phoneme's duration. The noise should
# equal the chance that the rounded length changes. That chance grows with |e| and noise with e^2,
# so the two can match at only one point: where this share of the samples changes length.
CHANGED_LENGTH_SHARE = 1e-3


class Seeds:
    """The weights are relative to the outputs' power over all of `samples`."""

    def __init__(
        self,
        model: ir.Model,
        samples: Samples,
        providers: Sequence[str],
        workers: int,
        by_divergence: bool = False,
    ) -> None:
        """`by_divergence` weighs a language model's logits by the KL divergence, not by SQNR."""
        graph, (traced, joined) = model.graph, with_origins(model)
        fetched = [*edit.values_of(graph), *(name + SUFFIX for name in joined)]
        self._session = Session(repeatable(tapped(traced, fetched)), providers, is_tapped=True)
        # No gradient passes through ArgMax, TopK and the like, so their inputs count as outputs.
        outputs = list(dict.fromkeys(map(edit.name, (*scored_outputs(graph), *decided_on(graph)))))
        self._lengths, self._runs = list(map(edit.name, predicted_lengths(graph))), len(samples)
        self._logits = _token_logits(graph) if by_divergence else None
        if self._logits:
            return

        def outputs_of(index: int) -> Tensors:
            return outputs_and_origins(self._forward(samples[index]), outputs)

        exact = list(ordered_map(outputs_of, range(len(samples)), workers))
        self._weights = OutputWeights(outputs, joined, exact, samples)
        self._choices = choice_weights(model, samples, self._weights, exact, workers)

    def run(self, batch: Batch, index: int) -> tuple[Tensors, dict[str, np.ndarray]]:
        """Return all tensors of one run, and its seeds. `index` fixes the random signs."""
        tensors, random = self._forward(batch), np.random.default_rng(index)
        if self._logits:
            return tensors, {self._logits: _divergence_seed(tensors[self._logits], random)}
        weighted = self._weights.of(tensors, batch).items()
        seeds = {name: random_signs(random, w.shape) * w for name, w in weighted}
        for name in self._lengths:
            values = tensors[name]
            # For a normal error, the mean of |e| is sqrt(2 / pi) times its root mean square.
            w = np.float32(np.sqrt(2 / np.pi * values.size / CHANGED_LENGTH_SHARE / self._runs))
            seeds[name] = seeds.get(name, 0) + random_signs(random, values.shape) * w
        for name, weight in self._choices.items():
            seeds[name] = seeds.get(name, 0) + random_signs(random, tensors[name].shape) * weight
        return tensors, seeds

    def _forward(self, batch: Batch) -> Tensors:
        return self._session.run(batch.feed, batch.names[0])


def _token_logits(graph: ir.Graph) -> str | None:
    """Name the model's only scored output, if that holds logits for each token."""
    first, *others = scored_outputs(graph)
    reads_tokens = any(value.name == TOKENS for value in graph.inputs)
    size = first.shape[2] if first.shape is not None and len(first.shape) == 3 else 0
    has_vocabulary = not isinstance(size, int) or size > MAX_TAGS
    is_logits = reads_tokens and has_vocabulary and "logits" in edit.name(first)
    return first.name if is_logits and not others else None


def _divergence_seed(logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A random vector whose covariance is diag(p) - p p^T, the Hessian of the KL divergence."""
    p = scipy.special.softmax(logits, -1)
    v = random_signs(random, p.shape) * np.sqrt(p)
    return finite_or_zero(v - p * v.sum(-1, keepdims=True))
