"""Quantize a weight that several graphs share only once, so that it is also stored once.

For example, an exported decoder may have an If with one branch for the first token and one for
later tokens, and the same weights in both. The first branch is quantized like any model. The second
copies the first's precisions, quantized weights and rescales (equalization and smoothing factors).
If the second reads a KV cache, `cached_steps.py` plans it.
"""

import dataclasses
import hashlib
import itertools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import entry_for
from ptqflow.backends.target import Target
from ptqflow.calibration.result import Statistics
from ptqflow.core.options import Mode, OperatorOptions, QuantizeOptions
from ptqflow.core.plan import LayerWeights, Plan, Precision
from ptqflow.core.statistics import TensorStatistics
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.feeding import CACHE
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.transforms.channel_groups import find_groups
from ptqflow.transforms.rescale import Rescale

MODES: dict[Precision, Mode] = {
    "integer": "static",
    "dynamic": "dynamic",
    "weights": "weights",
    "float": "float",
}


class Shared(NamedTuple):
    """What an earlier graph decided for a weight that `node` reads too."""

    node: str
    precision: Precision
    weights: LayerWeights | None
    # True for a Gemm or MatMul in static integers.
    is_static_product: bool
    # For a layer: the statistics of `tensors_around` it, where they were measured.
    observed: tuple[TensorStatistics | None, ...]


# The keys are weight names, as in `Plan.layers`.
SharedByName = dict[str, Shared]


class _Stored(NamedTuple):
    name: str
    node: ir.Node
    digest: bytes
    bias: np.ndarray | None


class WeightPool:
    """The weights of all graphs planned so far, looked up by a hash of their float values."""

    def __init__(self) -> None:
        self._planned: dict[bytes, tuple[Shared, np.ndarray | None]] = {}
        # For each graph: its plan, and the `_signs` of its layers.
        self._plans: list[tuple[Plan, dict[str, bytes]]] = []

    def add(self, model: ir.Model, plan: Plan, statistics: Statistics) -> None:
        self._plans.append((plan, _signs(model)))
        for name, node, digest, bias in _stored(model):
            if name in plan.layers or node.name not in plan.ties:
                precision = plan.precision(node)
                is_product = precision == "integer" and node.op_type in ("Gemm", "MatMul")
                around = tensors_around(layer) if (layer := Layer.of(node)) else ()
                observed = tuple(statistics.get(edit.name(value)) for value in around)
                weights = plan.layers.get(name)
                shared = Shared(edit.name(node), precision, weights, is_product, observed)
                self._planned.setdefault(digest, (shared, bias))

    def __bool__(self) -> bool:
        return bool(self._plans)

    def rescales_for(self, model: ir.Model) -> list[Rescale] | None:
        """Return the rescales to copy from an earlier graph, or None if no layer is shared."""
        names = {signs: name for name, signs in _signs(model).items()}
        groups = [list(map(edit.name, group.consumers)) for group in find_groups(model.graph)]
        by_members = {frozenset(group): group for group in groups}
        for plan, signs in self._plans:
            if names.keys().isdisjoint(signs.values()):
                continue
            copies = []
            for entry in plan.rescales:
                # `twins` are this graph's layers with the same weights. They must form one group.
                twins = frozenset(names.get(signs[layer], "") for layer in entry["layers"])
                if twins in by_members:
                    copies.append(entry | {"layers": by_members[twins]})
            return copies
        return None

    def shared_with(self, model: ir.Model) -> SharedByName:
        by_name: SharedByName = {}
        for name, node, digest, bias in _stored(model):
            if digest in self._planned:
                shared, former = self._planned[digest]
                weights = shared.weights
                # A corrected bias carries over only if the float biases are equal too.
                if weights and (bias is None or former is None or (bias != former).any()):
                    weights = dataclasses.replace(weights, bias=bias)
                by_name[name] = shared._replace(node=edit.name(node), weights=weights)
        return by_name

    def first_step(self, model: ir.Model, by_name: SharedByName) -> Plan | None:
        """If the model reads a KV cache and has only calibrated, shared layers: their plan."""
        layers = [by_name.get(layer.name) for layer in layers_of(model.graph)]
        is_known = bool(layers) and all(shared and any(shared.observed) for shared in layers)
        return self._plans[-1][0] if is_known and reads_cache(model) else None


def reads_cache(model: ir.Model) -> bool:
    return any(CACHE.match(edit.name(value)) for value in model.graph.inputs)


def starts_cache(model: ir.Model) -> bool:
    gives_cache = any(edit.name(value).startswith("present") for value in model.graph.outputs)
    return gives_cache and not reads_cache(model)


def tensors_around(layer: Layer) -> tuple[ir.Value, ...]:
    return layer.input, layer.node.outputs[0], layer.output


def with_precisions(
    options: QuantizeOptions, by_name: SharedByName, target: Target
) -> QuantizeOptions:
    """Fix the precision of each shared layer to what the earlier graph chose.

    Static MatMuls become dynamic where allowed: this graph has less data to calibrate ranges on.
    """
    may_be_dynamic = (
        options.mode == "auto" and "dynamic" in target.capabilities.modes and options.allows_dynamic
    )
    modes: dict[str, Mode | None] = {
        entry_for(shared.node): (
            "dynamic"
            if may_be_dynamic and shared.is_static_product
            else MODES.get(shared.precision)
        )
        for shared in by_name.values()
    }
    fixed = (
        OperatorOptions(name, mode)
        for name, mode in modes.items()
        if mode in target.capabilities.modes
    )
    return dataclasses.replace(options, operators=(*options.operators, *fixed))


def with_shared_weights(plan: Plan, by_name: SharedByName) -> Plan:
    """Reuse earlier quantized weights, wherever this graph's kernel can read them."""

    def is_usable(shared: Shared) -> bool:
        precision = plan.assignment[shared.node].precision
        if precision == "dynamic" and shared.is_static_product:
            return True
        # An integer kernel needs weights fitted for its precision. A weights-only layer can
        # dequantize any weights of up to 8 bits.
        return precision in (shared.precision, "weights") and shared.precision != "weights16"

    taken = {
        name: shared.weights
        for name, shared in by_name.items()
        if shared.weights and name in plan.layers and is_usable(shared)
    }
    return dataclasses.replace(plan, layers=plan.layers | taken, shared=frozenset(taken))


def _digest(kind: str, matrix: np.ndarray) -> bytes:
    content = hashlib.sha256(np.ascontiguousarray(matrix).data)
    content.update(repr((kind, matrix.shape)).encode())
    return content.digest()


def _signs(model: ir.Model) -> dict[str, bytes]:
    """Hash the signs of each layer's weights. A rescale's factors are positive, and keep them."""
    return {x.name: _digest("signs", np.signbit(x.matrix())) for x in layers_of(model.graph)}


def _stored(model: ir.Model) -> list[_Stored]:
    constants = itertools.chain(*constants_of(model.graph).values())
    return [
        *(
            _Stored(x.name, x.node, _digest("layer", x.matrix()), x.bias())
            for x in layers_of(model.graph)
        ),
        *(_Stored(c.name, c.node, _digest(c.node.op_type, c.matrix()), None) for c in constants),
    ]
