"""Find the activations that share one scale and zero point.

A Relu or Clip shares its parameters with its input, so that the quantizer does the clamping.
Tensors that are only moved or concatenated share theirs, so that nothing is rounded twice.
Each such group has an anchor: the tensor whose statistics set the group's range.
"""

from collections.abc import Callable

import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles


def find_anchor(
    value: ir.Value,
    is_integer: Callable[[ir.Node], bool],
    statistics: Statistics,
    is_clamped: bool = False,
) -> ir.Value:
    """Follow `value` through clamps, data movement and Concats for as long as all its uses do."""
    # A HardSigmoid's quantizer may do its clipping, so it needs its own range.
    if edit.kind(value.producer()) == "HardSigmoid":
        return value

    def passes_on(consumer: ir.Node) -> bool:
        if not is_integer(consumer) or len(consumer.outputs) != 1:
            return False
        if consumer.op_type == "Concat":
            # A range that includes other inputs' negative values would no longer clamp.
            return not is_clamped or statistics[edit.name(consumer.outputs[0])].minimum >= 0
        return roles.moves_values(consumer)

    while (consumer := edit.only_consumer(value)) and is_integer(consumer):
        if roles.clamp_bounds(consumer):
            is_clamped = True
        elif not passes_on(consumer):
            return value
        value = consumer.outputs[0]
    consumers = value.consumers()
    if value.is_graph_output() or not all(map(passes_on, consumers)):
        return value
    # Several branches can share an anchor if they meet again, as in spatial pyramid pooling.
    anchors = {find_anchor(n.outputs[0], is_integer, statistics, is_clamped) for n in consumers}
    return anchors.pop() if len(anchors) == 1 else value
