"""Choose the tensors that a caller wants to see, and save them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from ptqflow.backends.node_settings import matching
from ptqflow.data.samples import Samples
from ptqflow.evaluation.tensors import Pair, activation_pairs, weight_pairs
from ptqflow.graph.layer import layers_of
from ptqflow.quantizer.main import Quantized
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
    names = matching(model.graph, options.operators, "operators")
    names = names if options.operators else {layer.name for layer in layers}
    found: dict[str, Any] = {}
    if options.kind != "weights":
        if data is None or max(options.samples, default=0) >= len(data):
            raise InputError(
                f"The data has {len(data or ())} runs, and samples is {list(options.samples)}.\n"
                "Give data, and count its runs from 0."
            )
        runs = activation_pairs(model, result.plan, names, data.select(options.samples))
        found["activations"] = dict(zip(options.samples, map(_plain, runs), strict=True))
    if options.kind != "activations":
        found["weights"] = _plain(weight_pairs((x for x in layers if x.name in names), result.plan))
    if options.save_to:
        path = Path(options.save_to).expanduser()
        with scratch_beside(path) as scratch:
            np.savez(scratch / "tensors.npz", allow_pickle=False, **_flat(found))
            (scratch / "tensors.npz").replace(path)
    return found


def _plain(pairs: dict[str, Pair]) -> dict[str, dict[str, np.ndarray]]:
    return {name: {"float": a, "quantized": b} for name, (a, b) in pairs.items()}


def _flat(tree: dict[Any, Any], prefix: str = "") -> dict[str, np.ndarray]:
    flat: dict[str, np.ndarray] = {}
    for key, item in tree.items():
        flat |= _flat(item, f"{prefix}{key}|") if isinstance(item, dict) else {prefix + key: item}
    return flat
