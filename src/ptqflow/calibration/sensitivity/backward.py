"""A backward pass through any ONNX graph, given every tensor of one forward run.

Common operators have gradient rules in `rules.py`. Any other node is probed, which means that ONNX
Runtime runs it alone on test inputs:

1. An operator that only moves values runs on their indices, which shows where each value goes.
2. An elementwise operator gets its derivative by central differences.
3. Any other operator runs on a randomly perturbed input, to measure how much it amplifies errors.
   Its input gets a gradient of that magnitude with random signs, which is enough to predict noise.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.sensitivity.rules import RULES, SKIP_NORMS, WITH_WEIGHTS
from ptqflow.graph import edit, roles
from ptqflow.graph.constants import constants_of
from ptqflow.graph.extract import single_node_model
from ptqflow.runtime.draws import is_draw
from ptqflow.runtime.session import Session
from ptqflow.utils.errors import InputError

SELECTING = frozenset(
    "Compress GatherElements GatherND SpaceToDepth SplitToSequence SequenceAt "
    "SequenceConstruct ConcatFromSequence Trilu".split()
)
ELEMENTWISE = frozenset(
    "Abs Atan BatchNormalization Celu Cos Elu Gelu HardSigmoid LeakyRelu Mish Neg PRelu Selu Sin "
    "Softplus Softsign Swish com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu "
    "com.microsoft.QuickGelu".split()
)
# Only the first input of these operators gets a gradient. The rest are settings, such as sizes.
FIRST_INPUT_ONLY = frozenset({"Dropout", "Pad", "Resize"})
# A probe perturbs a tensor by this fraction of its root mean square, which is about one 8-bit step.
RELATIVE_STEP = 1 / 64
# Only smaller tensors are probed with indices. Larger indices would not be exact in float32.
MAX_INDICES = 2**24

# One run's arrays, by name. A sequence is a list of arrays.
Tensors = Mapping[str, Any]
ByValue = dict[ir.Value, np.ndarray]
# (tensor, gradient, consumer): the share of the gradient that comes through that consumer.
# If the consumer is None, the gradient is the tensor's total.
Gradient = tuple[ir.Value, np.ndarray, ir.Node | None]


class Backward:
    """Computes a model's gradients. Several threads may use one instance."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._sessions = model, dict[ir.Node, Session]()
        # External weights are memory-mapped on first use. Do that before any threads start.
        for value in model.graph.initializers.values():
            edit.constant(value)
        # Only tensors computed from the inputs' values or from quantizable constants, such as
        # embedding tables, need a gradient. A Shape's output, for example, does not.
        from_constants = (value for node in constants_of(model.graph) for value in node.outputs)
        self._wanted = {*model.graph.inputs, *from_constants}
        for node in model.graph:
            reads_values = edit.kind(node) not in roles.SHAPE_OPERATORS and not is_draw(node)
            if reads_values and not self._wanted.isdisjoint(edit.reads(node)):
                self._wanted.update(node.outputs)

    def gradients(
        self, tensors: Tensors, seeds: Mapping[str, np.ndarray], sample: int
    ) -> Iterator[Gradient]:
        """Yield each tensor's gradient. `seeds` has the gradients at the outputs.

        `sample` is the sample's number, which fixes the probes' random signs.
        A sequence's gradient is one flat array.
        """
        pending = dict(seeds)
        for node in reversed(self._model.graph):
            at_outputs = {v: pending.pop(edit.name(v)) for v in node.outputs if v.name in pending}
            yield from ((value, g, None) for value, g in at_outputs.items())
            if not at_outputs or self._wanted.isdisjoint(node.outputs):
                continue
            with np.errstate(all="ignore"):
                at_inputs = list(self._through(node, tensors, at_outputs, sample))
                for source, gradient in at_inputs:
                    name = edit.name(source)
                    pending[name] = pending[name] + gradient if name in pending else gradient
            yield from ((source, gradient, node) for source, gradient in at_inputs)
        inputs = self._model.graph.inputs
        yield from ((v, pending[v.name], None) for v in inputs if v.name in pending)

    def _through(
        self, node: ir.Node, tensors: Tensors, at_outputs: ByValue, sample: int
    ) -> Iterator[tuple[ir.Value, np.ndarray]]:
        kind, probed = edit.kind(node), set()
        is_skip_norm = kind in SKIP_NORMS.split() and len(node.outputs) == 4
        sources = [*node.inputs, *(v for v in edit.reads(node) if v not in node.inputs)]
        x = [array_of(value, tensors) for value in sources]
        for index, source in enumerate(sources[:1] if kind in FIRST_INPUT_ONLY else sources):
            # An initializer can be a graph input too, as its default value. It needs no gradient.
            if source not in self._wanted or source.is_initializer() or not _is_float(x[index]):
                continue
            gradient, g = None, at_outputs.get(node.outputs[0])
            has_rule = kind in RULES and not (index and kind in WITH_WEIGHTS)
            # A rule covers the first output. A skip norm's fourth is just the sum of its inputs.
            at_sum = at_outputs.get(node.outputs[-1]) if is_skip_norm else None
            if (
                has_rule
                and g is not None
                and g.size
                and len(at_outputs) == 1 + (at_sum is not None)
            ):
                y = tensors[edit.name(node.outputs[0])]
                gradient = _by_rule(node, x, y, g, index, at_sum)
            # If the node reads this tensor twice, one probe covers both uses, so do not repeat it.
            if gradient is None and source not in probed:
                probed.add(source)
                gradient = self._probe(node, source, tensors, at_outputs, sample)
            if gradient is not None:
                gradient = gradient.astype(np.float32, copy=False)
                yield source, gradient if np.isfinite(gradient.sum()) else finite_or_zero(gradient)

    def _probe(
        self, node: ir.Node, source: ir.Value, tensors: Tensors, at_outputs: ByValue, sample: int
    ) -> np.ndarray:
        feed = {edit.name(v): tensors[edit.name(v)] for v in edit.reads(node) if not v.const_value}
        original, kind = feed[edit.name(source)], edit.kind(node)
        x = flat(original)
        g = np.concatenate([gradient.reshape(-1) for gradient in at_outputs.values()])

        def run(values: np.ndarray) -> np.ndarray:
            if node not in self._sessions:
                alone = single_node_model(self._model, node, feed)
                self._sessions[node] = Session(alone, optimize=False)
            replaced = {edit.name(source): _shaped_like(values, original)}
            outputs = self._sessions[node].run(feed | replaced)
            return np.concatenate([flat(outputs[edit.name(value)]) for value in at_outputs])

        shape = x.shape if isinstance(original, list) else original.shape
        pads_zeros = kind == "Pad" and not edit.scalar(edit.optional(node, 2))
        if (pads_zeros or kind in SELECTING or roles.moves_values(node)) and x.size < MAX_INDICES:
            # Indices start at 1, so that 0 stands for padding.
            indices = run(np.arange(1, x.size + 1, dtype=np.float32)).astype(np.int64)
            if indices.shape == g.shape and ((indices >= 0) & (indices <= x.size)).all():
                return np.bincount(indices, g, x.size + 1)[1:].reshape(shape)
        finite = x[np.isfinite(x)]
        rms = float(np.sqrt(np.square(finite).mean())) if finite.size else 0
        step = RELATIVE_STEP * (rms or 1)
        if kind in ELEMENTWISE and x.size == g.size:
            return np.reshape(g * (run(x + step / 2) - run(x - step / 2)) / step, shape)
        random = np.random.default_rng([sample, zlib.crc32(edit.name(source).encode())])
        signs = random_signs(random, x.shape)
        try:
            change = finite_or_zero(run(x + step * signs) - run(x)) * g
            power = np.square(change, dtype=np.float64).sum() / step**2
        except (InputError, ValueError):
            # The perturbation changed a length or a branch. Assume that errors pass unchanged.
            power = np.square(g, dtype=np.float64).sum()
        return np.reshape(signs * np.sqrt(power / max(x.size, 1)), shape)


def _by_rule(
    node: ir.Node, x: list[Any], y: Any, g: np.ndarray, index: int, at_sum: np.ndarray | None
) -> np.ndarray | None:
    """Returns None if the rule does not cover this input or these shapes."""
    try:
        gradient, shape = RULES[edit.kind(node)](node, x, y, g, index), x[index].shape
        if gradient is not None and at_sum is not None:
            gradient = gradient + at_sum
        if gradient is None or gradient.shape == shape:
            return gradient
        # Sum over the axes along which the input was broadcast.
        extra = gradient.ndim - len(shape)
        axes = (*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1))
        return np.reshape(gradient.sum(axes), shape)
    except ValueError:
        return None


def array_of(value: ir.Value | None, tensors: Tensors) -> Any:
    return None if value is None else tensors.get(edit.name(value), edit.constant(value))


def random_signs(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(2 * random.integers(2, size=shape, dtype=np.int8) - 1, np.float32)


def finite_or_zero(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.nan_to_num(array, nan=0, posinf=0, neginf=0))


def _is_float(tensor: Any) -> bool:
    parts = tensor if isinstance(tensor, list) else [tensor]
    return any(isinstance(p, np.ndarray) and p.dtype.kind == "f" and p.size for p in parts)


def flat(tensor: Any) -> np.ndarray:
    """The values of a tensor, or of a sequence of tensors, as one vector."""
    parts = tensor if isinstance(tensor, list) else [tensor]
    return np.concatenate([np.zeros(0, np.float32), *(part.reshape(-1) for part in parts)])


def _shaped_like(values: np.ndarray, tensor: Any) -> Any:
    if not isinstance(tensor, list):
        return values.astype(tensor.dtype).reshape(tensor.shape)
    pieces = np.split(values, np.cumsum([part.size for part in tensor]))
    return list(map(_shaped_like, pieces, tensor))
