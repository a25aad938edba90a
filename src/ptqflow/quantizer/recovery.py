"""Quantized models from a plan and a float model, with no data.

A plan is for the float model as it was once normalized and rescaled, and holds that graph's
fingerprint. Every version of those rewrites is kept, and the fingerprint tells which one it was.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import TARGETS
from ptqflow.calibration.rescaling.choose import replay
from ptqflow.core.plan import QUANTIZED, STATIC, LayerWeights, Plan
from ptqflow.core.quant_params import QuantParams
from ptqflow.data.feeding.feeds import as_array
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.files import fingerprint
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.signature import describe
from ptqflow.graph.subgraphs import subgraphs_of
from ptqflow.graph.ties import tied_layers
from ptqflow.quantizer.assignment.constants import rounded_like
from ptqflow.quantizer.fitting.fit import WeightFitter
from ptqflow.quantizer.graphs import Planned
from ptqflow.quantizer.main import Quantized, finish
from ptqflow.transforms import order1 as v1
from ptqflow.transforms import order2 as v2
from ptqflow.transforms import order3 as v3
from ptqflow.transforms import order4 as v4
from ptqflow.transforms import order5 as v5
from ptqflow.transforms import rescale as rescales_v1
from ptqflow.transforms.layers_v1 import layer_of
from ptqflow.transforms.normalize import normalize
from ptqflow.utils.errors import InputError, listing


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
    inner, subgraphs = {subgraph.name: subgraph for subgraph in subgraphs_of(model.graph)}, {}
    for name, own in plan.subgraphs.items():
        own = dataclasses.replace(own, version=plan.version)
        lifted = _rewritten(inner[name].lifted(model), own) if name in inner else None
        if lifted is None or fingerprint(lifted) != own.model:
            raise InputError(
                f"The plan is damaged: it does not fit {name}.\n"
                "Copy plan.json and plan.npz again, from the same folder."
            )
        subgraphs[name] = _planned(lifted, own)
    return Planned(model, plan, subgraphs=subgraphs)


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
    if set(map(edit.name, model.graph)) != set(plan.assignment):
        raise InputError(
            "With these values the graph folds in another way.\n"
            "Set them in the float model, then calibrate and quantize it."
        )
    before = {layer.name: layer for layer in layers_of(former.model.graph)}
    layers = plan.layers | _refitted_constants(model.graph, plan)
    for layer in layers_of(model.graph):
        if layer.name in plan.layers:
            layers[layer.name] = _followed(layer, before[layer.name], plan)
    tensor_qparams, wide = (
        _refitted(own, model, former.model) for own in (plan.tensor_qparams, plan.tensor_qparams16)
    )
    subgraphs = {
        subgraph.name: _following(subgraph.lifted(model), former.subgraphs[subgraph.name])
        for subgraph in subgraphs_of(model.graph)
        if subgraph.name in former.subgraphs
    }
    plan = dataclasses.replace(
        plan, tensor_qparams=tensor_qparams, tensor_qparams16=wide, layers=layers
    )
    return dataclasses.replace(former, model=model, plan=plan, findings={}, subgraphs=subgraphs)


def _refitted_constants(graph: ir.Graph, plan: Plan) -> dict[str, LayerWeights]:
    tied = {edit.name(node) for node in tied_layers(graph)} if plan.ties else set()
    if untied := plan.ties.keys() - tied:
        raise InputError(
            f"With these values the table of {listing(untied)} is no longer its layer's weights.\n"
            "Set them in the float model, then calibrate and quantize it."
        )
    planned = (c for own in constants_of(graph).values() for c in own if c.name in plan.layers)
    return {
        c.name: rounded_like(c.matrix(), qparams.scheme, qparams.scale.shape[1] > 1, qparams.blocks)
        for c in planned
        for qparams in [plan.layers[c.name].qparams]
    }


def _refitted(
    tensor_qparams: dict[str, QuantParams], model: ir.Model, former: ir.Model
) -> dict[str, QuantParams]:
    """With new grids for the constants that changed."""
    tensor_qparams = dict(tensor_qparams)
    for name in tensor_qparams.keys() & model.graph.initializers.keys():
        now, was = (
            np.asarray(edit.constant(m.graph.initializers.get(name))) for m in (model, former)
        )
        if not np.array_equal(now, was):
            tensor_qparams[name] = tensor_qparams[name].scheme.fit(
                now.min(initial=0), now.max(initial=0)
            )
    return tensor_qparams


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
        has_grid = precision not in STATIC or edit.name(layer.input) in plan.tensor_qparams_of(
            precision
        )
        return has_grid and weights.qvalues.shape == layer.matrix().shape

    odd = [edit.name(node) for node in model.graph if edit.name(node) not in plan.assignment]
    odd += [layer.name for layer in map(layer_of, model.graph) if layer and not fits(layer)]
    odd += [
        constant.name
        for own in constants_of(model.graph).values()
        for constant in own
        if (weights := plan.layers.get(constant.name))
        and weights.qvalues.shape != constant.matrix().shape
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
            error += float(np.square(stored.qparams.dequantize(stored.qvalues) - matrix).sum())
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
    fits = (fitter.min_scale(moved) <= planned.qparams.scale).all()
    return dataclasses.replace(planned, bias=moved) if fits else fitter.nearest()
