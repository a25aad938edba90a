"""Quantized models from a plan and a float model, with no data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.base.errors import InputError, listing
from ptqflow.calibration.rescale import replay
from ptqflow.data.feeds import as_array
from ptqflow.engine import Quantized, finish
from ptqflow.graph import edit
from ptqflow.graph.files import fingerprint
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.signature import describe
from ptqflow.normalize.passes import normalize
from ptqflow.planning.fit import WeightFitter
from ptqflow.planning.plan import LayerWeights, Plan
from ptqflow.planning.recurrent import refit_lstms


def recover(original: ir.Model, plan: Plan) -> Quantized:
    model = _rescaled(original, plan)
    if fingerprint(model) != plan.model:
        raise InputError(
            "The plan was made for another model.\nGive the float model that was quantized."
        )
    return finish(model, plan, {})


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
    plan, model = former.plan, _rescaled(changed, former.plan)
    if set(map(edit.name, model.graph)) != set(plan.placement):
        raise InputError(
            "With these values the graph folds in another way.\n"
            "Set them in the float model, then calibrate and quantize it."
        )
    before = {layer.name: layer for layer in layers_of(former.float_model.graph)}
    layers = plan.layers | refit_lstms(model.graph, plan)
    for layer in layers_of(model.graph):
        if layer.name in plan.layers:
            layers[layer.name] = _followed(layer, before[layer.name], plan)
    grids = dict(plan.grids)
    for name in grids.keys() & model.graph.initializers.keys():
        constant = np.asarray(edit.constant(model.graph.initializers[name]))
        grids[name] = grids[name].scheme.fit(constant.min(initial=0), constant.max(initial=0))
    return finish(model, dataclasses.replace(plan, grids=grids, layers=layers), {})


def _rescaled(original: ir.Model, plan: Plan) -> ir.Model:
    model = normalize(original)
    replay(model, plan.rescales)
    return model


def _followed(layer: Layer, before: Layer, plan: Plan) -> LayerWeights:
    planned, fitter = plan.layers[layer.name], WeightFitter.like(plan, layer)
    bias, former = layer.bias(), before.bias()
    if not np.array_equal(layer.matrix(), before.matrix()):
        return fitter.nearest()
    if bias is None or former is None or planned.bias is None or np.array_equal(bias, former):
        return planned
    # The correction for the weights' rounding still holds.
    moved = np.asarray(planned.bias - former + bias, np.float32)
    fits = (fitter.least_scale(moved) <= planned.grid.scale).all()
    return dataclasses.replace(planned, bias=moved) if fits else fitter.nearest()
