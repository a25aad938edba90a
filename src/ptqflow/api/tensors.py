"""The work of `ONNXModule.inspect_tensors`: select tensors, pair them up, and save them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from ptqflow.backends.node_settings import matching
from ptqflow.data.samples import Samples
from ptqflow.evaluation.tensors import Pair, activation_pairs, weight_pairs
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.result import Quantized
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import scratch_beside
from ptqflow.utils.options import Between


@dataclass(frozen=True)
class InspectOptions:
    operators: tuple[str, ...] = ()
    samples: tuple[Annotated[int, Between(0)], ...] = (0,)
    kind: Literal["activations", "weights", "all"] = "activations"
    save_to: str | None = None


def inspect(result: Quantized, data: Samples | None, options: InspectOptions) -> dict[str, Any]:
    model, layers = result.float_model, layers_of(result.float_model.graph)
    names = {layer.name for layer in layers}
    if options.operators:
        names = matching(model.graph, options.operators, "operators")
    tensors: dict[str, Any] = {}
    if options.kind != "weights":
        if data is None or max(options.samples, default=0) >= len(data):
            raise InputError(
                f"The data has {len(data or ())} runs, and samples is {list(options.samples)}.\n"
                "Give data, and count its runs from 0."
            )
        runs = activation_pairs(model, result.plan, names, data.select(options.samples))
        tensors["activations"] = dict(zip(options.samples, map(_as_dicts, runs), strict=True))
    if options.kind != "activations":
        selected = (layer for layer in layers if layer.name in names)
        tensors["weights"] = _as_dicts(weight_pairs(selected, result.plan))
    if options.save_to:
        path = Path(options.save_to).expanduser()
        with scratch_beside(path) as scratch:
            np.savez(scratch / "tensors.npz", allow_pickle=False, **_flatten(tensors))
            (scratch / "tensors.npz").replace(path)
    return tensors


def _as_dicts(pairs: dict[str, Pair]) -> dict[str, dict[str, np.ndarray]]:
    return {name: {"float": p.original, "quantized": p.quantized} for name, p in pairs.items()}


def _flatten(tree: dict[Any, Any], prefix: str = "") -> dict[str, np.ndarray]:
    """Flatten nested dicts, and join their keys with "|"."""
    flat: dict[str, np.ndarray] = {}
    for key, item in tree.items():
        if isinstance(item, dict):
            flat |= _flatten(item, f"{prefix}{key}|")
        else:
            flat[prefix + key] = item
    return flat
