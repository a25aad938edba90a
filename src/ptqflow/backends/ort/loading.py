"""Keep ONNX Runtime from rewriting a model, as it loads it, into one that it rejects.

1. It fuses an AveragePool between two grids into a kernel that has no `dilations`.
2. It copies a grid past a Reshape, a Transpose or the like. It also makes such nodes of other float
   nodes, and of a MatMul and an Add that it turns into a Gemm. From opset 21 the copy names its
   type, and an int8 one then contradicts the shift to uint8 on x86.
3. It takes a float8 grid behind a Relu or Clip for an unsigned one, which would do the clamping.

A Sum of one input, which no pass removes, stands in the way. No value changes.
"""

import onnx_ir as ir

from ptqflow.core.plan import STATIC, Plan
from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import is_dequantized, quantized_type

# Where QuantizeLinear can name its type.
OUTPUT_DTYPE_OPSET = 21
# No grid is copied past these.
BARRIERS = frozenset({"Sum", "QuantizeLinear", *roles.SHAPE_OPERATORS})


def fence_dilated_pools(editor: edit.Editor) -> None:
    for node in editor.graph:
        if edit.kind(node) != "AveragePool":
            continue
        if set(edit.attribute(node, "dilations", ())) <= {1}:
            node.attributes.pop("dilations", None)
        elif is_dequantized(edit.operand(node)):
            _fence(editor, edit.operand(node), [node])


def fence_int8_from_floats(editor: edit.Editor, plan: Plan) -> None:
    for value in _named_int8(editor.graph):
        if consumers := _float_consumers(value, plan):
            _fence(editor, value, consumers)


def fence_float8_from_clamps(editor: edit.Editor) -> None:
    for node in [node for node in editor.graph if node.op_type == "QuantizeLinear"]:
        source = edit.operand(node)
        while roles.moves_values(source.producer()):
            source = edit.operand(edit.producer(source))
        is_clamped = edit.kind(source.producer()) in ("Relu", "Clip")
        if is_clamped and quantized_type(node) == ir.DataType.FLOAT8E4M3FN:
            _fence(editor, edit.operand(node), [node])


def fence_int8_products(model: ir.Model) -> None:
    editor = edit.Editor(model)
    for value in _named_int8(model.graph):
        for result in _reshaped_products(value, model.graph):
            _fence(editor, result, list(result.consumers()))


def omit_int8_zero_points(model: ir.Model, plan: Plan) -> None:
    """In place of fences, where they are 0: ONNX Runtime shifts no grid without a zero point."""
    for value in _named_int8(model.graph):
        is_zero = edit.scalar(edit.producer(value).inputs[2]) == 0
        if is_zero and (_float_consumers(value, plan) or _reshaped_products(value, model.graph)):
            edit.producer(value).resize_inputs(2)


def _named_int8(graph: ir.Graph) -> list[ir.Value]:
    """The dequantized int8 activations, at an opset where copies of their grids name the type."""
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
    consumers = (node for node in value.consumers() if node.op_type not in BARRIERS)
    return [node for node in consumers if plan.precision(node) not in STATIC]


def _reshaped_products(value: ir.Value, graph: ir.Graph) -> list[ir.Value]:
    """The results of MatMuls that would become a Reshape and a Gemm, which takes fixed sizes."""
    free = {n.value for port in graph.inputs for n in port.shape or () if not isinstance(n, int)}

    def would_be_reshaped(result: ir.Value) -> bool:
        named = {n.value for n in result.shape or () if not isinstance(n, int) and n.value}
        is_matrix = result.shape is not None and len(result.shape) == 2
        return edit.kind(edit.only_consumer(result)) == "Add" and not (is_matrix or named & free)

    results = (node.outputs[0] for node in value.consumers() if node.op_type == "MatMul")
    return list(filter(would_be_reshaped, results))


def _fence(editor: edit.Editor, value: ir.Value, consumers: list[ir.Node]) -> None:
    fence = editor.append_to(value, "Sum", [], f"{value.name}_apart")
    for node, index in list(value.uses()):
        if node in consumers:
            node.replace_input_with(index, fence)
