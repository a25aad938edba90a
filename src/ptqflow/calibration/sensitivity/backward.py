"""A backward pass through any ONNX graph, given every tensor of one forward run.

An operator with no rule of its own is run alone, by ONNX Runtime:

1. one that only moves values, on their indices, which shows where each went;
2. an elementwise one on nudged values, which gives its slopes;
3. any other on randomly nudged values, which shows how much error it passes on. Its input then
   gets a random gradient of that power.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.sensitivity.rules import RULES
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
# Only their first input holds values. The others are sizes or limits.
FIRST_INPUT_ONLY = frozenset({"Dropout", "Pad", "Resize"})
# As a share of a tensor's root mean square: about the step of an 8-bit grid.
NUDGE = 1 / 64
# float32 holds whole numbers up to here.
MAX_INDICES = 2**24


class Gradient(NamedTuple):
    value: ir.Value
    array: np.ndarray
    # The one consumer that this share comes through, or None for the sum over all.
    consumer: ir.Node | None


class Backward:
    """Threads may share it."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._sessions = model, dict[ir.Node, Session]()
        # External weights are mapped on first use, which threads must not race for.
        for value in model.graph.initializers.values():
            edit.constant(value)
        # The tensors that follow from the inputs' values or from large constants, and not just
        # from shapes.
        self._wanted = {
            *model.graph.inputs,
            *(v for n in constants_of(model.graph) for v in n.outputs),
        }
        for node in model.graph:
            reads_values = edit.kind(node) not in roles.SHAPE_OPERATORS and not is_draw(node)
            if reads_values and not self._wanted.isdisjoint(edit.reads(node)):
                self._wanted.update(node.outputs)

    def gradients(
        self, tensors: Mapping[str, Any], seeds: Mapping[str, np.ndarray], sample: int
    ) -> Iterator[Gradient]:
        """From the outputs back. A sequence's gradient is one flat array."""
        pending = dict(seeds)
        for node in reversed(self._model.graph):
            arrived = [pending.pop(edit.name(value), None) for value in node.outputs]
            pairs = zip(node.outputs, arrived, strict=True)
            yield from (Gradient(value, g, None) for value, g in pairs if g is not None)
            if all(g is None for g in arrived) or self._wanted.isdisjoint(node.outputs):
                continue
            with np.errstate(all="ignore"):
                shares = list(self._through(node, tensors, arrived, sample))
                for source, gradient in shares:
                    name = edit.name(source)
                    pending[name] = pending[name] + gradient if name in pending else gradient
            yield from (Gradient(source, gradient, node) for source, gradient in shares)
        inputs = self._model.graph.inputs
        yield from (Gradient(v, pending[v.name], None) for v in inputs if v.name in pending)

    def _through(
        self, node: ir.Node, tensors: Mapping[str, Any], arrived: list[Any], sample: int
    ) -> Iterator[tuple[ir.Value, np.ndarray]]:
        kind, probed = edit.kind(node), set()
        sources = [*node.inputs, *(v for v in edit.reads(node) if v not in node.inputs)]
        x: list[Any] = [
            None if v is None else tensors.get(edit.name(v), edit.constant(v)) for v in sources
        ]
        for index, source in enumerate(sources[:1] if kind in FIRST_INPUT_ONLY else sources):
            if source is None or source not in self._wanted or not _is_float(x[index]):
                continue
            if source.is_initializer():  # An optional input.
                continue
            gradient = None
            if kind in RULES and arrived[0] is not None and arrived[0].size:
                y = tensors[edit.name(node.outputs[0])]
                gradient = _by_rule(node, x, y, arrived[0], index)
            if gradient is None and source not in probed:
                probed.add(source)
                gradient = self._probe(node, source, tensors, arrived, sample)
            if gradient is not None:
                gradient = gradient.astype(np.float32, copy=False)
                is_finite = np.isfinite(gradient.sum())
                yield source, gradient if is_finite else np.nan_to_num(gradient, True, 0, 0, 0)

    def _probe(
        self,
        node: ir.Node,
        source: ir.Value,
        tensors: Mapping[str, Any],
        arrived: list[Any],
        sample: int,
    ) -> np.ndarray:
        feed = {edit.name(v): tensors[edit.name(v)] for v in edit.reads(node) if not v.const_value}
        original, kind = feed[edit.name(source)], edit.kind(node)
        x = flat(original)
        reached = {
            edit.name(v): g for v, g in zip(node.outputs, arrived, strict=True) if g is not None
        }
        g = np.concatenate([gradient.reshape(-1) for gradient in reached.values()])

        def run(values: np.ndarray, others: Mapping[str, Any] = feed) -> np.ndarray:
            given = {**others, edit.name(source): _shaped_like(values, original)}
            outputs = self._session(node, feed).run(given)
            return np.concatenate([flat(outputs[name]) for name in reached])

        shape = x.shape if isinstance(original, list) else original.shape
        is_pad = kind == "Pad" and not edit.scalar(edit.optional(node, 2))
        if (is_pad or kind in SELECTING or roles.moves_values(node)) and x.size < MAX_INDICES:
            places = run(np.arange(1, x.size + 1, dtype=np.float32)).astype(np.int64)
            if (
                places.shape == g.shape
                and 0 <= places.min(initial=0) <= places.max(initial=0) <= x.size
            ):
                return np.bincount(places, g, x.size + 1)[1:].reshape(shape)
        finite = x[np.isfinite(x)]
        step = NUDGE * (float(np.sqrt(np.square(finite).mean())) if finite.size else 0) or NUDGE
        if kind in ELEMENTWISE and x.size == g.size:
            return np.reshape(g * (run(x + step / 2) - run(x - step / 2)) / step, shape)
        random = np.random.default_rng([sample, zlib.crc32(edit.name(source).encode())])
        signs = random_signs(random, x.shape)
        try:
            change = np.nan_to_num(run(x + step * signs) - run(x), True, 0, 0, 0) * g
            power = np.square(change, dtype=np.float64).sum() / step**2
        except (InputError, ValueError):
            # The nudge changed a length or a branch, so the error is taken to pass as it is.
            power = np.square(g, dtype=np.float64).sum()
        return np.reshape(signs * np.sqrt(power / max(x.size, 1)), shape)

    def _session(self, node: ir.Node, feed: Mapping[str, Any]) -> Session:
        if node not in self._sessions:
            self._sessions[node] = Session(
                single_node_model(self._model, node, feed), optimize=False
            )
        return self._sessions[node]


def _by_rule(node: ir.Node, x: list[Any], y: Any, g: np.ndarray, index: int) -> np.ndarray | None:
    """None for a form of the operator whose shapes its rule does not know."""
    try:
        gradient = RULES[edit.kind(node)](node, x, y, g, index)
        return None if gradient is None else _summed_to(gradient, x[index].shape)
    except ValueError:
        return None


def random_signs(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(2 * random.integers(2, size=shape, dtype=np.int8) - 1, np.float32)


def _is_float(tensor: Any) -> bool:
    parts = tensor if isinstance(tensor, list) else [tensor]
    return any(isinstance(p, np.ndarray) and p.dtype.kind == "f" and p.size for p in parts)


def flat(tensor: Any) -> np.ndarray:
    """Of a tensor or a sequence."""
    parts = tensor if isinstance(tensor, list) else [tensor]
    return np.concatenate([np.zeros(0, np.float32), *(part.reshape(-1) for part in parts)])


def _shaped_like(values: np.ndarray, tensor: Any) -> Any:
    if not isinstance(tensor, list):
        return values.astype(tensor.dtype).reshape(tensor.shape)
    pieces = np.split(values, np.cumsum([part.size for part in tensor]))
    return list(map(_shaped_like, pieces, tensor))


def _summed_to(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Undo broadcasting."""
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    axes = (*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1))
    return np.reshape(gradient.sum(axes), shape)
