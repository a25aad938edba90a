"""Quantized models from a plan and a float model, with no data.

A plan is for the float model as it was once normalized and rescaled, and holds that graph's
fingerprint. Every version of those rewrites is kept, and the fingerprint tells which one it was.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import TARGETS
from ptqflow.calibration.rescaling.choose import replay
from ptqflow.core.plan import QUANTIZED, STATIC, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.fingerprint import fingerprint
from ptqflow.graph.layer import Layer
from ptqflow.graph.subgraphs import subgraphs_of
from ptqflow.graph.ties import tied_layers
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
