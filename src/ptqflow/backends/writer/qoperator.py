"""The QOperator format: fuse each DequantizeLinear, operator and QuantizeLinear into one node."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from ptqflow.core.plan import Plan
from ptqflow.graph import edit, roles

# The domain of ONNX Runtime's own operators.
CONTRIB = "com.microsoft"


class Quantized(NamedTuple):
    """The inputs of a DequantizeLinear."""

    qvalues: ir.Value
    scale: ir.Value
    zero_point: ir.Value


class Lowering(NamedTuple):
    op_type: str
    domain: str
    # Orders the new node's inputs, given the operands and the output's scale and zero point.
    arrange: Callable[[list[Quantized], list[ir.Value]], list[ir.Value]]


def _output_last(operands: list[Quantized], output_qparams: list[ir.Value]) -> list[ir.Value]:
    return [*(part for operand in operands for part in operand), *output_qparams]


def _output_first(operands: list[Quantized], output_qparams: list[ir.Value]) -> list[ir.Value]:
    return output_qparams + _output_last(operands, [])


def _bias_last(operands: list[Quantized], output_qparams: list[ir.Value]) -> list[ir.Value]:
    return _output_last(operands[:2], output_qparams) + [bias.qvalues for bias in operands[2:]]


LOWERINGS = {
    "Conv": Lowering("QLinearConv", "", _bias_last),
    "Gemm": Lowering("QGemm", CONTRIB, _bias_last),
    "Concat": Lowering("QLinearConcat", CONTRIB, _output_first),
    **{
        kind: Lowering(f"QLinear{kind}", CONTRIB, _output_last)
        for kind in "Add Mul AveragePool GlobalAveragePool Sigmoid LeakyRelu".split()
    },
}


def lower_to_qoperator(model: ir.Model, plan: Plan) -> None:
    editor = edit.Editor(model)
    for node in [node for node in model.graph if plan.precision(node) == "integer"]:
        if node.op_type == "MatMul":
            _lower_matmul(editor, node)
        elif node.op_type in LOWERINGS:
            _lower_by_table(editor, node, LOWERINGS[node.op_type])
        elif roles.moves_values(node):
            _move_integers(editor, node)
        if node.domain == CONTRIB:
            model.opset_imports[CONTRIB] = 1
    for node in reversed(model.graph):
        result = node.outputs[0]
        if node.op_type == "DequantizeLinear" and not (result.uses() or result.is_graph_output()):
            editor.remove(node)


def _source(dequantized: ir.Value) -> Quantized:
    return Quantized(*(edit.operand(edit.producer(dequantized), index) for index in range(3)))


def _quantizer(value: ir.Value) -> ir.Node:
    (consumer,) = value.consumers()
    return consumer


def _lower_by_table(editor: edit.Editor, node: ir.Node, lowering: Lowering) -> None:
    operands = [_source(value) for value in node.inputs if value is not None]
    # A Gemm's output stays float.
    quantizer = None if node.op_type == "Gemm" else _quantizer(node.outputs[0])
    output_qparams = [edit.operand(quantizer, index) for index in (1, 2)] if quantizer else []
    inputs = lowering.arrange(operands, output_qparams)
    node.op_type, node.domain = lowering.op_type, lowering.domain
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    if quantizer:
        _drop_quantizer(editor, node.outputs[0], quantizer)


def _lower_matmul(editor: edit.Editor, node: ir.Node) -> None:
    """QLinearMatMul would quantize the output, which the plan leaves float."""
    x, w, name = _source(edit.operand(node, 0)), _source(edit.operand(node, 1)), edit.name(node)
    inputs = [x.qvalues, w.qvalues, x.zero_point, w.zero_point]
    product = editor.insert(node, "MatMulInteger", inputs, f"{name}_sums")
    sums = editor.apply(node, "Cast", product.outputs, f"{name}_float", to=ir.DataType.FLOAT)
    scale = editor.apply(node, "Mul", [x.scale, w.scale], f"{name}_scale")
    editor.bypass(node, editor.apply(node, "Mul", [sums, scale], f"{name}_scaled"))
    product.name = name


def _move_integers(editor: edit.Editor, node: ir.Node) -> None:
    """A node that only moves values has one scale on both sides, so it needs neither DQ nor Q."""
    node.replace_input_with(0, _source(edit.operand(node)).qvalues)
    for value in node.outputs:
        _drop_quantizer(editor, value, _quantizer(value))


def _drop_quantizer(editor: edit.Editor, value: ir.Value, quantizer: ir.Node) -> None:
    value.type = edit.operand(quantizer, 2).type
    editor.bypass(quantizer, value)
