"""Implement `ONNXModule.set_tensors`: change a float model's weights, and update its plan."""

import dataclasses
import itertools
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
from ptqflow.quantizer.fitting.weights import WeightFitter, quantize_symmetric
from ptqflow.quantizer.graphs import Planned
from ptqflow.quantizer.result import Quantized, finish
from ptqflow.transforms.released import rebuild
from ptqflow.utils.errors import InputError, listing

QUANTIZE_AGAIN = "Set them in the float model, then calibrate and quantize it."


def with_tensors(original: ir.Model, tensors: Mapping[str, Any]) -> ir.Model:
    """Return a copy of a float model in which the named initializers have new values."""
    model = original.clone()
    initializers = model.graph.initializers
    for name, new_value in tensors.items():
        former = edit.constant(initializers.get(name))
        if former is None or former.dtype.kind != "f":
            raise InputError(
                f"{name!r} is no float initializer of the float model.\n"
                f"It has {listing(initializers, 6)}."
            )
        array = as_array(new_value, name)
        if array.shape != former.shape or array.dtype.kind != "f" or not np.isfinite(array).all():
            raise InputError(
                f"{name} is {describe(former.shape, former.dtype)}, and the new value is "
                f"{describe(array.shape, array.dtype)}.\nGive finite floats of that shape."
            )
        initializers[name].const_value = ir.tensor(array.astype(former.dtype), name=name)
    return model


def requantize_changes(changed: ir.Model, former: Quantized) -> Quantized:
    """Quantize the changed float model, keeping all of the former plan that is still valid."""
    return finish(_updated_graph(changed, former.planned))


def _updated_graph(changed: ir.Model, former: Planned) -> Planned:
    plan = former.plan
    model = rebuild(changed, plan.passes, plan.rescales)
    if set(map(edit.name, model.graph)) != set(plan.assignment):
        raise InputError(f"With these values the graph folds in another way.\n{QUANTIZE_AGAIN}")
    if plan.ties and (untied := plan.ties.keys() - map(edit.name, tied_layers(model.graph))):
        cause = f"With these values the table of {listing(untied)} is no longer its layer's weights"
        raise InputError(f"{cause}.\n{QUANTIZE_AGAIN}")
    former_layers = {layer.name: layer for layer in layers_of(former.model.graph)}
    layers = plan.layers | _requantized_constants(model.graph, plan)
    for layer in layers_of(model.graph):
        if layer.name in plan.layers:
            layers[layer.name] = _updated_weights(layer, former_layers[layer.name], plan)
    subgraphs = {
        subgraph.name: _updated_graph(subgraph.lifted(model), former.subgraphs[subgraph.name])
        for subgraph in subgraphs_of(model.graph)
        if subgraph.name in former.subgraphs
    }
    plan = dataclasses.replace(
        plan,
        tensor_qparams=_updated_qparams(plan.tensor_qparams, model, former.model),
        tensor_qparams16=_updated_qparams(plan.tensor_qparams16, model, former.model),
        layers=layers,
    )
    return dataclasses.replace(former, model=model, plan=plan, findings={}, subgraphs=subgraphs)


def _requantized_constants(graph: ir.Graph, plan: Plan) -> dict[str, LayerWeights]:
    """Round embedding tables and other large constants again, in their planned format."""
    weights = {}
    for constant in itertools.chain(*constants_of(graph).values()):
        if constant.name in plan.layers:
            matrix, old = constant.matrix(), plan.layers[constant.name].qparams
            by_row = old.scale.shape[1] > 1
            weights[constant.name] = quantize_symmetric(matrix, old.scheme, by_row, old.blocks)
    return weights


def _updated_qparams(
    tensor_qparams: dict[str, QuantParams], model: ir.Model, former: ir.Model
) -> dict[str, QuantParams]:
    """Fit a new scale and zero point to each constant operand that changed."""
    updated = dict(tensor_qparams)
    for name in updated.keys() & model.graph.initializers.keys():
        new = np.asarray(edit.constant(model.graph.initializers[name]))
        old = np.asarray(edit.constant(former.graph.initializers.get(name)))
        if not np.array_equal(new, old):
            updated[name] = updated[name].scheme.fit(new.min(initial=0), new.max(initial=0))
    return updated


def _updated_weights(layer: Layer, former: Layer, plan: Plan) -> LayerWeights:
    """Round changed weights to nearest. Unchanged weights keep their refined values."""
    planned, fitter = plan.layers[layer.name], WeightFitter.like(plan, layer, TARGETS[plan.target])
    if not np.array_equal(layer.matrix(), former.matrix()):
        return fitter.nearest()
    new, old = layer.bias(), former.bias()
    if new is None or old is None or planned.bias is None or np.array_equal(new, old):
        return planned
    # Only the bias changed, so the planned bias correction still holds.
    bias = np.asarray(planned.bias - old + new, np.float32)
    bias_fits_int32 = (fitter.min_scale(bias) <= planned.qparams.scale).all()
    return dataclasses.replace(planned, bias=bias) if bias_fits_int32 else fitter.nearest()
