"""Keep ONNX Runtime's optimizer from breaking or slowing a model with int8 activations.

The optimizer copies Q/DQ pairs past Reshape, Transpose and the like, even past Reshapes that it
adds itself. From opset 21 the copied Q has `output_dtype` int8. On x86 a later pass converts int8
pairs to uint8 for the fast kernels but forgets that attribute, so the model fails to load.

A "barrier" is a Sum with one input. It changes no value, but stops the copying.
"""

import onnx_ir as ir

from ptqflow.backends.ort.fusions import add_barrier
from ptqflow.core.plan import STATIC, Plan
from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import quantized_type

# The opset in which QuantizeLinear got its `output_dtype` attribute.
OUTPUT_DTYPE_OPSET = 21
# The optimizer copies no Q/DQ pair past these operators, so they need no barrier.
SAFE_CONSUMERS = frozenset({"Sum", "QuantizeLinear", *roles.SHAPE_OPERATORS})


def guard_int8_before_floats(editor: edit.Editor, plan: Plan) -> None:
    for value in _int8_at_risk(editor.graph):
        if consumers := _float_consumers(value, plan):
            add_barrier(editor, value, consumers)


def guard_int8_matmuls(model: ir.Model) -> None:
    editor = edit.Editor(model)
    for value in _int8_at_risk(model.graph):
        for result in _reshaped_matmuls(value, model.graph):
            add_barrier(editor, result, result.consumers())


def omit_int8_zero_points(model: ir.Model, plan: Plan) -> None:
    """Avoid barriers by removing zero points that are 0. A DQ with no zero point stays int8."""
    for value in _int8_at_risk(model.graph):
        is_zero = edit.scalar(edit.producer(value).inputs[2]) == 0
        if is_zero and (_float_consumers(value, plan) or _reshaped_matmuls(value, model.graph)):
            edit.producer(value).resize_inputs(2)


def split_int8_forks(model: ir.Model) -> None:
    """Give each consumer of an int8 tensor its own Q/DQ pair, behind a fusion barrier.

    The fast kernels need uint8, and the optimizer converts a pair only if it has one consumer.
    """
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
            # The optimizer would merge equal Qs that read the same tensor, so add a barrier each.
            if number:
                shared = editor.append_to(shared, "Sum", [], f"{name}_shared")
            quantized = editor.append_to(shared, "QuantizeLinear", qparams, f"{name}_own_codes")
            copy = editor.append_to(quantized, "DequantizeLinear", qparams, f"{name}_own")
            consumer.replace_input_with(index, copy)


def _int8_at_risk(graph: ir.Graph) -> list[ir.Value]:
    """List the dequantized int8 activations, or none before opset 21, where loading works."""
    if graph.opset_imports[""] < OUTPUT_DTYPE_OPSET:
        return []
    return [
        node.outputs[0]
        for node in graph
        if node.op_type == "DequantizeLinear"
        and edit.operand(node).const_value is None
        and quantized_type(node) == ir.DataType.INT8
    ]


def _float_consumers(value: ir.Value, plan: Plan) -> list[ir.Node]:
    consumers = (node for node in value.consumers() if node.op_type not in SAFE_CONSUMERS)
    return [node for node in consumers if plan.precision(node) not in STATIC]


def _reshaped_matmuls(value: ir.Value, graph: ir.Graph) -> list[ir.Value]:
    """List the outputs of the MatMuls of `value` that would become a Reshape and a Gemm.

    The optimizer does that if an Add follows, and the output has a fixed shape of rank 3 or more.
    """
    free_axes = {name for port in graph.inputs for name in _axis_names(port)}

    def would_be_reshaped(result: ir.Value) -> bool:
        is_matrix = result.shape is not None and len(result.shape) == 2
        is_fixed = free_axes.isdisjoint(_axis_names(result))
        return edit.kind(edit.only_consumer(result)) == "Add" and is_fixed and not is_matrix

    results = (node.outputs[0] for node in value.consumers() if node.op_type == "MatMul")
    return list(filter(would_be_reshaped, results))


def _axis_names(value: ir.Value) -> list[str]:
    return [axis.value for axis in value.shape or () if not isinstance(axis, int) and axis.value]
