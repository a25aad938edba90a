"""Give a graph the codes that another one already has for the same weights.

The branches of a merged decoder share all of theirs. The first is quantized like any model. The
next repeats its rescales, and takes its precisions and codes, so that they are stored once.
"""

import dataclasses
import hashlib
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import entry_for
from ptqflow.backends.target import Target
from ptqflow.core.options import Mode, OperatorOptions, QuantizeOptions
from ptqflow.core.plan import LayerWeights, Plan, Precision
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import layers_of
from ptqflow.transforms.channel_groups import find_groups
from ptqflow.transforms.rescale import Entry

MODES: dict[Precision, Mode] = {
    "integer": "static",
    "dynamic": "dynamic",
    "weights": "weights",
    "float": "float",
}


class Shared(NamedTuple):
    node: str
    precision: Precision
    weights: LayerWeights | None
    is_static_product: bool


# By the name under which a plan keeps its codes.
Given = dict[str, Shared]


class _Stored(NamedTuple):
    name: str
    node: ir.Node
    digest: bytes
    bias: np.ndarray | None


class Pool:
    """The weights of the graphs that are planned so far."""

    def __init__(self) -> None:
        self._planned: dict[bytes, tuple[Shared, np.ndarray | None]] = {}
        # Each graph's rescales, and the digests that its layers had before them.
        self._rescales: list[tuple[list[Entry], dict[str, bytes]]] = []

    def add(self, normalized: ir.Model, rescaled: ir.Model, plan: Plan) -> None:
        self._rescales.append((plan.rescales, {s.name: s.digest for s in _stored(normalized)}))
        for name, node, digest, bias in _stored(rescaled):
            if name in plan.layers or node.name not in plan.ties:
                precision = plan.precision(node)
                is_product = precision == "integer" and node.op_type in ("Gemm", "MatMul")
                shared = Shared(edit.name(node), precision, plan.layers.get(name), is_product)
                self._planned.setdefault(digest, (shared, bias))

    def rescales_for(self, model: ir.Model) -> list[Entry] | None:
        """None for a graph that shares no layer's weights, and so may choose its own."""
        layers = {layer.name for layer in layers_of(model.graph)}
        own = {s.digest: s.name for s in _stored(model) if s.name in layers}
        groups = [list(map(edit.name, group.consumers)) for group in find_groups(model.graph)]
        by_members = {frozenset(names): names for names in groups}
        for entries, digests in self._rescales:
            if not own.keys().isdisjoint(digests.values()):
                twins = (frozenset(own.get(digests[n]) for n in e["layers"]) for e in entries)
                pairs = zip(entries, map(by_members.get, twins), strict=True)  # type: ignore[arg-type]
                return [entry | {"layers": names} for entry, names in pairs if names]
        return None

    def given_to(self, model: ir.Model) -> Given:
        given: Given = {}
        for name, node, digest, bias in _stored(model):
            if digest in self._planned:
                shared, former = self._planned[digest]
                weights = shared.weights
                if weights and (bias is None or former is None or (bias != former).any()):
                    weights = dataclasses.replace(weights, bias=bias)
                given[name] = shared._replace(node=edit.name(node), weights=weights)
        return given


def with_precisions(options: QuantizeOptions, given: Given, target: Target) -> QuantizeOptions:
    """A later graph has fewer values to take ranges from, so its products measure their own."""
    measures = (
        options.mode == "auto" and "dynamic" in target.capabilities.modes and options.allows_dynamic
    )
    modes: dict[str, Mode | None] = {
        entry_for(own.node): (
            "dynamic" if measures and own.is_static_product else MODES.get(own.precision)
        )
        for own in given.values()
    }
    fixed = (
        OperatorOptions(name, mode)
        for name, mode in modes.items()
        if mode in target.capabilities.modes
    )
    return dataclasses.replace(options, operators=(*options.operators, *fixed))


def with_shared_weights(plan: Plan, given: Given) -> Plan:
    """Integer kernels take only codes that were made for them. Float ones take any."""
    taken = {
        name: shared.weights
        for name, shared in given.items()
        if shared.weights and name in plan.layers
        for own in [plan.assignment[shared.node].precision]
        if own in (shared.precision, "weights") or (own == "dynamic" and shared.is_static_product)
        if shared.precision != "weights16"
    }
    return dataclasses.replace(plan, layers=plan.layers | taken, shared=frozenset(taken))


def _stored(model: ir.Model) -> list[_Stored]:
    def digest(kind: str, matrix: np.ndarray) -> bytes:
        content = hashlib.sha256(np.ascontiguousarray(matrix).data)
        content.update(repr((kind, matrix.shape)).encode())
        return content.digest()

    constants = (constant for own in constants_of(model.graph).values() for constant in own)
    return [
        *(
            _Stored(x.name, x.node, digest("layer", x.matrix()), x.bias())
            for x in layers_of(model.graph)
        ),
        *(_Stored(c.name, c.node, digest(c.node.op_type, c.matrix()), None) for c in constants),
    ]
