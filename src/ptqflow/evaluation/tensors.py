"""A quantized model's inner tensors beside the float model's."""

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
    """Behind its bias and its Relu or Clip: a grid that clamps leaves nothing to see before."""
    layer = Layer.of(node)
    return roles.after_clamp(layer.output if layer else node.outputs[0])


def activation_pairs(
    model: ir.Model, plan: Plan, names: set[str], samples: Samples
) -> Iterator[dict[str, Pair]]:
    """For each batch, the named nodes' results."""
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
        wanted, got = (session.run(batch.feed, batch.names[0]) for session in sessions)
        yield {
            name: _without_repeats(Pair(wanted[tensor], got[tensor]), batch)
            for name, tensor in tensors.items()
            if is_numeric(wanted[tensor])
        }


def _without_repeats(pair: Pair, batch: Batch) -> Pair:
    kept = batch.without_repeats(pair.original)
    return pair if kept is pair.original else Pair(kept, batch.trim(pair.quantized))


def weight_pairs(layers: Iterable[Layer], plan: Plan) -> dict[str, Pair]:
    """By the initializer's name, with the codes turned back into the numbers they stand for."""
    pairs = {}
    for layer in layers:
        planned, weight = plan.layers.get(layer.name), layer.as_weight(layer.matrix())
        restored = (
            layer.as_weight(planned.qparams.dequantize(planned.qvalues)) if planned else weight
        )
        precision = plan.precision(layer.node)
        stored = DTYPES[precision].onnx.numpy() if precision in HALF else np.float32
        pairs[edit.name(layer.weight)] = Pair(weight.copy(), restored.astype(stored).astype("f4"))
        if layer.bias_port and (bias := layer.bias()) is not None:
            moved = bias if planned is None or planned.bias is None else planned.bias
            pairs[edit.name(edit.operand(*layer.bias_port))] = Pair(
                bias.copy(), moved.astype(stored).astype("f4")
            )
    return pairs
