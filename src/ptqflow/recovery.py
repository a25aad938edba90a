"""Quantized models from a plan and a float model, with no data.

A plan is for the float model as it was once normalized and rescaled, and holds that graph's
fingerprint. Every version of those rewrites is kept, and the fingerprint tells which one it was.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.base.errors import InputError, listing
from ptqflow.data.feeding.feeds import as_array
from ptqflow.engine import Quantized, finish
from ptqflow.engine.graphs import Planned
from ptqflow.graph import edit
from ptqflow.graph.bodies import bodies_of
from ptqflow.graph.constants import constants_of
from ptqflow.graph.files import fingerprint
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.signature import describe
from ptqflow.graph.ties import tied_layers
from ptqflow.graph.v1 import layer_of
from ptqflow.normalize.passes import normalize
from ptqflow.normalize.v1 import passes as v1
from ptqflow.normalize.v2 import passes as v2
from ptqflow.normalize.v3 import passes as v3
from ptqflow.normalize.v4 import passes as v4
from ptqflow.normalize.v5 import passes as v5
from ptqflow.numerics.grid import Grid
from ptqflow.planning.constants import rounded_like
from ptqflow.planning.fit import WeightFitter
from ptqflow.planning.plan import QUANTIZED, STATIC, LayerWeights, Plan
from ptqflow.rescaling.choose import replay
from ptqflow.rescaling.v1 import rewrite as rescales_v1
from ptqflow.targets import TARGETS


class Version(NamedTuple):
    normalize: Callable[[ir.Model], ir.Model]
    replay: Callable[[ir.Model, list[dict[str, Any]]], None]


# No entry is ever changed or removed.
VERSIONS = {
    1: Version(v1.normalize, rescales_v1.replay),
    2: Version(v2.normalize, rescales_v1.replay),
    3: Version(v3.normalize, rescales_v1.replay),
    4: Version(v4.normalize, rescales_v1.replay),
    5: Version(v5.normalize, rescales_v1.replay),
}


def recover(original: ir.Model, plan: Plan) -> Quantized:
    if plan.target not in TARGETS:
        raise InputError(
            f"The plan is damaged, or of a later release: there is no target {plan.target!r}.\n"
            "Copy plan.json again, or upgrade ptqflow."
        )
    refusals = []
    for version in (*reversed(VERSIONS), None):
        attempt = dataclasses.replace(plan, version=version)
        try:
            model = _rewritten(original, attempt)
        except InputError as refusal:  # One version may take a model that another refuses.
            refusals.append(refusal)
            continue
        if fingerprint(model) == plan.model:
            return finish(_planned(model, attempt))
    cause = f" {str(refusals[-1]).splitlines()[0]}" if refusals else ""
    raise InputError(
        f"The plan was made for another model.{cause}\nGive the float model that was quantized."
    )


def _planned(model: ir.Model, plan: Plan) -> Planned:
    _check_fit(model, plan)
    _check_weights(model, plan)
    inner, bodies = {body.name: body for body in bodies_of(model.graph)}, {}
    for name, own in plan.bodies.items():
        own = dataclasses.replace(own, version=plan.version)
        lifted = _rewritten(inner[name].lifted(model), own) if name in inner else None
        if lifted is None or fingerprint(lifted) != own.model:
            raise InputError(
                f"The plan is damaged: it does not fit {name}.\n"
                "Copy plan.json and plan.npz again, from the same folder."
            )
        bodies[name] = _planned(lifted, own)
    return Planned(model, plan, bodies=bodies)


def with_tensors(original: ir.Model, tensors: Mapping[str, Any]) -> ir.Model:
    """A copy of a float model in which the named initializers have new values."""
    model = original.clone()
    known = model.graph.initializers
    for name, given in tensors.items():
        former = edit.constant(known.get(name))
        if former is None or former.dtype.kind != "f":
            raise InputError(
                f"{name!r} is no float initializer of the float model.\nIt has {listing(known, 6)}."
            )
        array = as_array(given, name)
        if array.shape != former.shape or array.dtype.kind != "f" or not np.isfinite(array).all():
            raise InputError(
                f"{name} is {describe(former.shape, former.dtype)}, and the new value is "
                f"{describe(array.shape, array.dtype)}.\nGive finite floats of that shape."
            )
        known[name].const_value = ir.tensor(array.astype(former.dtype), name=name)
    return model


def follow(changed: ir.Model, former: Quantized) -> Quantized:
    """Quantize anew just what differs in a float model whose tensors were set."""
    return finish(_following(changed, former.planned))


def _following(changed: ir.Model, former: Planned) -> Planned:
    plan, model = former.plan, _rewritten(changed, former.plan)
    if set(map(edit.name, model.graph)) != set(plan.placement):
        raise InputError(
            "With these values the graph folds in another way.\n"
            "Set them in the float model, then calibrate and quantize it."
        )
    before = {layer.name: layer for layer in layers_of(former.model.graph)}
    layers = plan.layers | _refitted_constants(model.graph, plan)
    for layer in layers_of(model.graph):
        if layer.name in plan.layers:
            layers[layer.name] = _followed(layer, before[layer.name], plan)
    grids, wide = (_refitted(own, model, former.model) for own in (plan.grids, plan.wide_grids))
    bodies = {
        body.name: _following(body.lifted(model), former.bodies[body.name])
        for body in bodies_of(model.graph)
        if body.name in former.bodies
    }
    plan = dataclasses.replace(plan, grids=grids, wide_grids=wide, layers=layers)
    return dataclasses.replace(former, model=model, plan=plan, findings={}, bodies=bodies)


def _refitted_constants(graph: ir.Graph, plan: Plan) -> dict[str, LayerWeights]:
    tied = {edit.name(node) for node in tied_layers(graph)} if plan.ties else set()
    if untied := plan.ties.keys() - tied:
        raise InputError(
            f"With these values the table of {listing(untied)} is no longer its layer's weights.\n"
            "Set them in the float model, then calibrate and quantize it."
        )
    planned = (c for own in constants_of(graph).values() for c in own if c.name in plan.layers)
    return {
        c.name: rounded_like(c.matrix(), grid.scheme, grid.scale.shape[1] > 1, grid.blocks)
        for c in planned
        for grid in [plan.layers[c.name].grid]
    }


def _refitted(grids: dict[str, Grid], model: ir.Model, former: ir.Model) -> dict[str, Grid]:
    """With new grids for the constants that changed."""
    grids = dict(grids)
    for name in grids.keys() & model.graph.initializers.keys():
        now, was = (
            np.asarray(edit.constant(m.graph.initializers.get(name))) for m in (model, former)
        )
        if not np.array_equal(now, was):
            grids[name] = grids[name].scheme.fit(now.min(initial=0), now.max(initial=0))
    return grids


def _rewritten(original: ir.Model, plan: Plan) -> ir.Model:
    version = Version(normalize, replay) if plan.version is None else VERSIONS[plan.version]
    model = version.normalize(original)
    version.replay(model, plan.rescales)
    return model


def _check_fit(model: ir.Model, plan: Plan) -> None:
    """The fingerprint vouches for the model, and not for the rest of the plan."""

    def fits(layer: Layer) -> bool:
        precision, weights = plan.precision(layer.node), plan.layers.get(layer.name)
        if weights is None:
            return precision not in QUANTIZED
        has_grid = precision not in STATIC or edit.name(layer.input) in plan.grids_of(precision)
        return has_grid and weights.codes.shape == layer.matrix().shape

    odd = [edit.name(node) for node in model.graph if edit.name(node) not in plan.placement]
    odd += [layer.name for layer in map(layer_of, model.graph) if layer and not fits(layer)]
    odd += [
        constant.name
        for own in constants_of(model.graph).values()
        for constant in own
        if (weights := plan.layers.get(constant.name))
        and weights.codes.shape != constant.matrix().shape
    ]
    tied = {edit.name(n): x.name for n, x in tied_layers(model.graph).items()} if plan.ties else {}
    odd += [name for name, layer in plan.ties.items() if tied.get(name) != layer]
    if odd:
        raise InputError(
            f"The plan is damaged: it does not fit {listing(odd, 4)}.\n"
            "Copy plan.json and plan.npz again, from the same folder."
        )


def _check_weights(model: ir.Model, plan: Plan) -> None:
    """Up to release 0.2.0, nothing ties plan.npz to plan.json but the weights themselves.

    Another model's weights are further from these than zeros would be. Rounded ones never are.
    """
    power = error = 0.0
    for layer in map(layer_of, model.graph):
        if layer and (stored := plan.layers.get(layer.name)):
            matrix = layer.matrix()
            power += float(np.square(matrix).sum())
            error += float(np.square(stored.grid.dequantize(stored.codes) - matrix).sum())
    if error > power:
        raise InputError(
            "The weights in plan.npz are not this model's.\n"
            "Copy plan.json and plan.npz again, from the same folder."
        )


def _followed(layer: Layer, before: Layer, plan: Plan) -> LayerWeights:
    planned, fitter = plan.layers[layer.name], WeightFitter.like(plan, layer, TARGETS[plan.target])
    bias, former = layer.bias(), before.bias()
    if not np.array_equal(layer.matrix(), before.matrix()):
        return fitter.nearest()
    if bias is None or former is None or planned.bias is None or np.array_equal(bias, former):
        return planned
    # The correction for the weights' rounding still holds.
    moved = np.asarray(planned.bias - former + bias, np.float32)
    fits = (fitter.least_scale(moved) <= planned.grid.scale).all()
    return dataclasses.replace(planned, bias=moved) if fits else fitter.nearest()
