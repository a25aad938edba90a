"""Pair a quantized model's activations and weights with the float model's."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import arithmetic_for
from ptqflow.backends.writer.write import write_qdq
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import HALF, Plan
from ptqflow.data.samples import Batch, Samples
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.runtime.draws import repeatable
from ptqflow.runtime.observe import is_numeric
from ptqflow.runtime.session import Session


class Pair(NamedTuple):
    original: np.ndarray
    quantized: np.ndarray


def result_of(node: ir.Node) -> ir.Value:
    """The node's output after its bias and its Relu or Clip.

    A quantized kernel fuses those, so the quantized model has no earlier tensor to compare.
    """
    layer = Layer.of(node)
    return roles.after_clamp(layer.output if layer else node.outputs[0])


def activation_pairs(
    model: ir.Model, plan: Plan, names: set[str], samples: Samples
) -> Iterator[dict[str, Pair]]:
    """Yield for each batch the float and the quantized output of each named node."""
    tapped = model.clone()
    results = {edit.name(n): result_of(n) for n in tapped.graph if edit.name(n) in names}
    tensors = {name: edit.name(value) for name, value in results.items()}
    tapped.graph.outputs.extend(
        [value for value in dict.fromkeys(results.values()) if not value.is_graph_output()]
    )
    sessions = (
        Session(repeatable(tapped)),
        Session(repeatable(write_qdq(tapped, plan)), arithmetic=arithmetic_for(plan.target)),
    )
    for batch in samples:
        expected, actual = (session.run(batch.feed, batch.names[0]) for session in sessions)
        yield {
            name: _without_repeats(Pair(expected[tensor], actual[tensor]), batch)
            for name, tensor in tensors.items()
            if is_numeric(expected[tensor])
        }


def _without_repeats(pair: Pair, batch: Batch) -> Pair:
    """Drop the repeated samples that pad a batch to the model's fixed size."""
    kept = batch.without_repeats(pair.original)
    return pair if kept is pair.original else Pair(kept, batch.trim(pair.quantized))


def weight_pairs(layers: Iterable[Layer], plan: Plan) -> dict[str, Pair]:
    """Pair each weight and bias with its dequantized values, under the initializer's name."""
    pairs = {}
    for layer in layers:
        layer_plan, precision = plan.layers.get(layer.name), plan.precision(layer.node)
        dtype = DTYPES[precision].onnx.numpy() if precision in HALF else np.float32
        weight = new_weight = layer.as_weight(layer.matrix())
        if layer_plan:
            new_weight = layer.as_weight(layer_plan.qparams.dequantize(layer_plan.qvalues))
        pairs[edit.name(layer.weight)] = Pair(weight.copy(), new_weight.astype(dtype).astype("f4"))
        if layer.bias_port and (bias := layer.bias()) is not None:
            new_bias = bias if layer_plan is None or layer_plan.bias is None else layer_plan.bias
            name = edit.name(edit.operand(*layer.bias_port))
            pairs[name] = Pair(bias.copy(), new_bias.astype(dtype).astype("f4"))
    return pairs
