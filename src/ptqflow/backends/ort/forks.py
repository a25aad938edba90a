"""Give each consumer of an int8 tensor a QuantizeLinear of its own.

On x86, ONNX Runtime gets to its uint8 kernels by shifting int8 pairs of QuantizeLinear and
DequantizeLinear, but only pairs with one consumer. So a shared tensor goes through float: a Sum of
one input, which no pass removes, and then a pair for each consumer. No value changes.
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
        rounded, uses = node.outputs[0], list(node.outputs[0].uses())
        if len(uses) + len(qvalues.uses()) + rounded.is_graph_output() <= 2:
            continue
        name = edit.name(rounded)
        shared = editor.append_to(rounded, "Sum", [], f"{name}_shared")
        editor.substitute(rounded, shared, except_in=[edit.producer(shared)])
        for consumer, index in list(qvalues.uses()):
            if consumer is not node:  # It reads only the shape.
                consumer.replace_input_with(index, shared)
        for number, (consumer, index) in enumerate(uses):
            # Equal nodes of one input would be merged again.
            if number:
                shared = editor.append_to(shared, "Sum", [], f"{name}_shared")
            own = editor.append_to(shared, "QuantizeLinear", qparams, f"{name}_own_codes")
            consumer.replace_input_with(
                index, editor.append_to(own, "DequantizeLinear", qparams, f"{name}_own")
            )
