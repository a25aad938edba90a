"""Set tensors."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import TARGETS
from ptqflow.core.plan import LayerWeights, Plan
from ptqflow.core.quant_params import QuantParams
from ptqflow.data.feeding.feeds import as_array
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.signature import describe
from ptqflow.graph.subgraphs import subgraphs_of
from ptqflow.graph.ties import tied_layers
from ptqflow.quantizer.fitting.constants import quantize_symmetric
from ptqflow.quantizer.fitting.weights import WeightFitter
from ptqflow.quantizer.graphs import Planned
from ptqflow.quantizer.main import Quantized, finish
from ptqflow.quantizer.recovery import _rewritten
from ptqflow.utils.errors import InputError, listing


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


def requantize_changes(changed: ir.Model, former: Quantized) -> Quantized:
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
        c.name: quantize_symmetric(
            c.matrix(), qparams.scheme, qparams.scale.shape[1] > 1, qparams.blocks
        )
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
