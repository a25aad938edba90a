"""The work of `ONNXModule.inspect_tensors`: select tensors, pair them up, and save them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from ptqflow.backends.node_settings import matching
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import HALF, Plan
from ptqflow.data.samples import Arrays, Samples
from ptqflow.evaluation.report.layers import activation_pairs
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer, layers_of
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
            cause = f"The data has {len(data or ())} runs, and samples is {list(options.samples)}."
            raise InputError(f"{cause}\nGive data, and count its runs from 0.")
        runs = activation_pairs(model, result.plan, names, data.select(options.samples))
        tensors["activations"] = dict(zip(options.samples, runs, strict=True))
    if options.kind != "activations":
        tensors["weights"] = _weight_pairs([x for x in layers if x.name in names], result.plan)
    if options.save_to:
        path = Path(options.save_to).expanduser()
        with scratch_beside(path) as scratch:
            np.savez(scratch / "tensors.npz", allow_pickle=False, **_flatten(tensors))
            (scratch / "tensors.npz").replace(path)
    return tensors


def _weight_pairs(layers: list[Layer], plan: Plan) -> dict[str, Arrays]:
    """Pair each weight and bias with its dequantized values, under the initializer's name."""
    pairs = {}
    for layer in layers:
        fitted, precision = plan.layers.get(layer.name), plan.precision(layer.node)
        matrix = fitted.qparams.dequantize(fitted.qvalues) if fitted else layer.matrix()
        stored = [(layer.weight, layer.as_weight(layer.matrix()), layer.as_weight(matrix))]
        if layer.bias_port and (bias := layer.bias()) is not None:
            new_bias = bias if fitted is None or fitted.bias is None else fitted.bias
            stored.append((edit.operand(*layer.bias_port), bias, new_bias))
        dtype = DTYPES[precision].onnx.numpy() if precision in HALF else np.float32
        for value, old, new in stored:
            rounded = new.astype(dtype).astype(np.float32)
            pairs[edit.name(value)] = {"float": old.copy(), "quantized": rounded}
    return pairs


def _flatten(tree: dict[Any, Any], prefix: str = "") -> Arrays:
    """Flatten nested dicts, and join their keys with "|"."""
    flat: Arrays = {}
    for key, item in tree.items():
        name = f"{prefix}{key}"
        flat |= _flatten(item, f"{name}|") if isinstance(item, dict) else {name: item}
    return flat
