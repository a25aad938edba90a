"""Lower DequantizeLinear, operator, QuantizeLinear to one operator that works on codes."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from ptqflow.core.plan import Plan
from ptqflow.graph import edit, roles

CONTRIB = "com.microsoft"

# Codes, scale and zero point.
Coded = list[ir.Value]


class Lowering(NamedTuple):
    op_type: str
    domain: str
    # From the coded inputs and the output's scale and zero point, to the new node's inputs.
    arrange: Callable[[list[Coded], list[ir.Value]], list[ir.Value]]


def _in_order(inputs: list[Coded], qparams: list[ir.Value]) -> list[ir.Value]:
    return [*(part for coded in inputs for part in coded), *qparams]


def _bias_last(inputs: list[Coded], qparams: list[ir.Value]) -> list[ir.Value]:
    return _in_order(inputs[:2], qparams) + [bias[0] for bias in inputs[2:]]


LOWERINGS = {
    "Conv": Lowering("QLinearConv", "", _bias_last),
    "Gemm": Lowering("QGemm", CONTRIB, _bias_last),
    "Concat": Lowering(
        "QLinearConcat", CONTRIB, lambda inputs, qparams: qparams + _in_order(inputs, [])
    ),
    **{
        kind: Lowering(f"QLinear{kind}", CONTRIB, _in_order)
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
            _move_codes(editor, node)
        if node.domain == CONTRIB:
            model.opset_imports[CONTRIB] = 1
    for node in reversed(model.graph):
        result = node.outputs[0]
        if node.op_type == "DequantizeLinear" and not (result.uses() or result.is_graph_output()):
            editor.remove(node)


def _coded(value: ir.Value) -> Coded:
    return [edit.operand(edit.producer(value), index) for index in range(3)]


def _quantizer(value: ir.Value) -> ir.Node:
    (consumer,) = value.consumers()
    return consumer


def _lower_by_table(editor: edit.Editor, node: ir.Node, lowering: Lowering) -> None:
    inputs = [_coded(value) for value in node.inputs if value is not None]
    # A Gemm's result stays float.
    quantizer = None if node.op_type == "Gemm" else _quantizer(node.outputs[0])
    qparams = [edit.operand(quantizer, index) for index in (1, 2)] if quantizer else []
    arranged = lowering.arrange(inputs, qparams)
    node.op_type, node.domain = lowering.op_type, lowering.domain
    node.resize_inputs(len(arranged))
    for index, value in enumerate(arranged):
        node.replace_input_with(index, value)
    if quantizer:
        _give_codes(editor, node.outputs[0], quantizer)


def _lower_matmul(editor: edit.Editor, node: ir.Node) -> None:
    x, w = (_coded(edit.operand(node, index)) for index in (0, 1))
    name = edit.name(node)
    sums = editor.insert(node, "MatMulInteger", [x[0], w[0], x[2], w[2]], f"{name}_sums")
    wide = editor.apply(node, "Cast", sums.outputs, f"{name}_float", to=ir.DataType.FLOAT)
    scale = editor.apply(node, "Mul", [x[1], w[1]], f"{name}_scale")
    editor.bypass(node, editor.apply(node, "Mul", [wide, scale], f"{name}_scaled"))
    sums.name = name


def _move_codes(editor: edit.Editor, node: ir.Node) -> None:
    """Its input and its outputs share one grid."""
    node.replace_input_with(0, _coded(edit.operand(node))[0])
    for value in node.outputs:
        _give_codes(editor, value, _quantizer(value))


def _give_codes(editor: edit.Editor, value: ir.Value, quantizer: ir.Node) -> None:
    value.type = edit.operand(quantizer, 2).type
    editor.bypass(quantizer, value)
