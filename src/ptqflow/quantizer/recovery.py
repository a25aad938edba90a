"""Rebuild a quantized model from its stored plan and its float model, with no data."""

import dataclasses
import itertools

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import TARGETS
from ptqflow.core.plan import CURRENT_PASSES, QUANTIZED, STATIC, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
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
    """Return the model with the plan's fingerprint, and the name of the passes that gave it.

    The passes that the plan names are tried first. The other orders serve plans that name none,
    and plans made from statistics that an earlier release had normalized.
    """
    orders = [*RELEASED_ORDERS, CURRENT_PASSES]
    cause = ""
    for passes in sorted(orders, key=lambda name: name != plan.passes):
        try:
            model = rebuild(original, passes, plan.rescales)
        except InputError as refusal:  # Another order may accept the model.
            cause = f" {str(refusal).splitlines()[0]}"
            continue
        if fingerprint(model) == plan.model:
            return model, passes
    if plan.passes not in (None, *orders):
        raise InputError(
            f"The plan needs the passes {plan.passes!r}, which this release lacks.\n"
            "Upgrade ptqflow."
        )
    raise InputError(
        f"The plan was made for another model.{cause}\nGive the float model that was quantized."
    )


def _checked(model: ir.Model, plan: Plan) -> Planned:
    """Check a graph's plan against its model, then rebuild and check each of its subgraphs."""
    _check_structure(model, plan)
    _check_weights(model, plan)
    subgraphs = {subgraph.name: subgraph for subgraph in subgraphs_of(model.graph)}
    planned = {}
    for name, inner_plan in plan.subgraphs.items():
        inner = None
        if name in subgraphs:
            inner = rebuild(subgraphs[name].lifted(model), plan.passes, inner_plan.rescales)
        if inner is None or fingerprint(inner) != inner_plan.model:
            raise InputError(f"The plan is damaged: it does not fit {name}.\n{COPY_AGAIN}")
        planned[name] = _checked(inner, dataclasses.replace(inner_plan, passes=plan.passes))
    return Planned(model, plan, subgraphs=planned)


def _check_structure(model: ir.Model, plan: Plan) -> None:
    """The fingerprint only identifies the model. The plan's entries may still be damaged."""
    graph = model.graph
    misfits = [edit.name(node) for node in graph if edit.name(node) not in plan.assignment]
    misfits += [layer.name for layer in layers_of(graph) if not _has_entries(layer, plan)]
    for constant in itertools.chain(*constants_of(graph).values()):
        weights = plan.layers.get(constant.name)
        if weights and weights.qvalues.shape != constant.matrix().shape:
            misfits.append(constant.name)
    if plan.ties:
        ties = {edit.name(gather): layer.name for gather, layer in tied_layers(graph).items()}
        misfits += [gather for gather, layer in plan.ties.items() if ties.get(gather) != layer]
    if misfits:
        raise InputError(
            f"The plan is damaged: it does not fit {listing(misfits, 4)}.\n{COPY_AGAIN}"
        )


def _has_entries(layer: Layer, plan: Plan) -> bool:
    """Return whether the plan has the weights and the input scale that the layer needs."""
    precision, weights = plan.precision(layer.node), plan.layers.get(layer.name)
    if weights is None:
        return precision not in QUANTIZED
    if precision in STATIC and plan.qparams_at(layer.node, layer.input) is None:
        return False
    return weights.qvalues.shape == layer.matrix().shape


def _check_weights(model: ir.Model, plan: Plan) -> None:
    """Catch another model's plan.npz, for which formats 1 and 2 have no hash.

    The error of rounded weights is smaller than the weights themselves. That of unrelated weights
    is larger.
    """
    power = error = 0.0
    for layer in layers_of(model.graph):
        if stored := plan.layers.get(layer.name):
            matrix = layer.matrix()
            power += float(np.square(matrix).sum())
            error += float(np.square(stored.qparams.dequantize(stored.qvalues) - matrix).sum())
    if error > power:
        raise InputError(f"The weights in plan.npz are not this model's.\n{COPY_AGAIN}")
