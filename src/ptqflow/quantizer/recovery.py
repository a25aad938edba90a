"""Rebuild a quantized model from its stored plan and its float model, with no data."""

import dataclasses
from collections.abc import Iterable
from itertools import chain

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import TARGETS
from ptqflow.core.plan import CURRENT_PASSES, QUANTIZED, STATIC, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.fingerprint import fingerprint
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.subgraphs import subgraphs_of
from ptqflow.graph.ties import tied_layers
from ptqflow.quantizer.graphs import Planned
from ptqflow.quantizer.result import Quantized, finish
from ptqflow.transforms.released import RELEASED_ORDERS, rebuild
from ptqflow.utils.errors import InputError, listing

COPY_AGAIN = "Copy plan.json and plan.npz again, from the same folder."


def recover(original: ir.Model, plan: Plan) -> Quantized:
    if plan.target not in TARGETS:
        raise InputError(
            f"The plan is damaged, or of a later release: there is no target {plan.target!r}.\n"
            "Copy plan.json again, or upgrade ptqflow."
        )
    model, passes = _rebuild_float_model(original, plan)
    return finish(_checked(model, dataclasses.replace(plan, passes=passes)))


def _rebuild_float_model(original: ir.Model, plan: Plan) -> tuple[ir.Model, str]:
    """Rebuild the normalized float model that the plan was made for, and name the passes used.

    Each release's normalization passes are tried, starting with the version that the plan names.
    A plan may name no version, or be based on an older release's calibration.
    """
    orders = [*RELEASED_ORDERS, CURRENT_PASSES]
    cause = ""
    for passes in sorted(orders, key=lambda name: name != plan.passes):
        try:
            model = rebuild(original, passes, plan.rescales)
        except InputError as refusal:  # Other passes may accept the model.
            cause = f" {str(refusal).splitlines()[0]}"
            continue
        if fingerprint(model) == plan.model:
            return model, passes
    if plan.passes not in (None, *orders):
        raise InputError(f"This release lacks the plan's passes {plan.passes!r}.\nUpgrade ptqflow.")
    raise InputError(
        f"The plan was made for another model.{cause}\nGive the float model that was quantized."
    )


def _checked(model: ir.Model, plan: Plan) -> Planned:
    if misfits := _misfits(model.graph, plan):
        raise _damaged(misfits)
    _check_weights(model, plan)
    subgraphs = {subgraph.name: subgraph for subgraph in subgraphs_of(model.graph)}
    planned = {}
    for name, inner_plan in plan.subgraphs.items():
        inner = None
        if name in subgraphs:
            inner = rebuild(subgraphs[name].lifted(model), plan.passes, inner_plan.rescales)
        if inner is None or fingerprint(inner) != inner_plan.model:
            raise _damaged([name])
        planned[name] = _checked(inner, dataclasses.replace(inner_plan, passes=plan.passes))
    return Planned(model, plan, subgraphs=planned)


def _misfits(graph: ir.Graph, plan: Plan) -> list[str]:
    """Name the nodes and weights whose entries in the plan are missing or have the wrong shape."""
    misfits = [edit.name(node) for node in graph if edit.name(node) not in plan.assignment]
    for layer in layers_of(graph):
        precision = plan.precision(layer.node)
        lacks_scale = precision in STATIC and plan.qparams_at(layer.node, layer.input) is None
        if lacks_scale or (precision in QUANTIZED and layer.name not in plan.layers):
            misfits.append(layer.name)
    weights: Iterable[Layer | Constant] = chain(layers_of(graph), *constants_of(graph).values())
    for weight in weights:
        stored = plan.layers.get(weight.name)
        if stored and stored.qvalues.shape != weight.matrix().shape:
            misfits.append(weight.name)
    if plan.ties:
        ties = {edit.name(gather): layer.name for gather, layer in tied_layers(graph).items()}
        misfits += [gather for gather, layer in plan.ties.items() if ties.get(gather) != layer]
    return misfits


def _damaged(misfits: list[str]) -> InputError:
    return InputError(f"The plan is damaged: it does not fit {listing(misfits, 4)}.\n{COPY_AGAIN}")


def _check_weights(model: ir.Model, plan: Plan) -> None:
    """Detect another model's plan.npz. Plans in formats 1 and 2 store no hash of that file.

    The stored weights should be close to the float weights. An error that is larger than the float
    weights themselves means another model.
    """
    power = error = 0.0
    for layer in layers_of(model.graph):
        if stored := plan.layers.get(layer.name):
            matrix = layer.matrix()
            power += float(np.square(matrix).sum())
            error += float(np.square(stored.qparams.dequantize(stored.qvalues) - matrix).sum())
    if error > power:
        raise InputError(f"The weights in plan.npz are not this model's.\n{COPY_AGAIN}")
