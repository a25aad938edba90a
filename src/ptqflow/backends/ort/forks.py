"""Give each consumer of an int8 tensor its own Q/DQ pair.

ONNX Runtime's fast x86 kernels take uint8. It shifts int8 Q/DQ pairs to uint8, but only pairs
with one consumer. So a shared tensor is dequantized, passes a fusion barrier, and is quantized
again for each consumer.
"""

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.qdq import quantized_type


def split_int8_forks(model: ir.Model) -> None:
    editor = edit.Editor(model)
    for node in [node for node in model.graph if node.op_type == "DequantizeLinear"]:
        if quantized_type(node) != ir.DataType.INT8 or edit.operand(node).producer() is None:
            continue
        qvalues, *qparams = (edit.operand(node, index) for index in range(3))
        dequantized, uses = node.outputs[0], list(node.outputs[0].uses())
        # Shape and Size read the quantized tensor directly, and count as consumers too.
        shape_uses = [use for use in qvalues.uses() if use.node is not node]
        if len(uses) + len(shape_uses) + dequantized.is_graph_output() <= 1:
            continue
        name = edit.name(dequantized)
        shared = editor.append_to(dequantized, "Sum", [], f"{name}_shared")
        editor.substitute(dequantized, shared, except_in=[edit.producer(shared)])
        for consumer, index in shape_uses:
            consumer.replace_input_with(index, shared)
        for number, (consumer, index) in enumerate(uses):
            # The optimizer would merge equal quantizers of one tensor, so each gets a barrier.
            if number:
                shared = editor.append_to(shared, "Sum", [], f"{name}_shared")
            quantized = editor.append_to(shared, "QuantizeLinear", qparams, f"{name}_own_codes")
            copy = editor.append_to(quantized, "DequantizeLinear", qparams, f"{name}_own")
            consumer.replace_input_with(index, copy)
