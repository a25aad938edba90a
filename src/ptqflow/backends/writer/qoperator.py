"""The QOperator format: fuse each DequantizeLinear, operator and QuantizeLinear into one node."""

from itertools import chain
from typing import NamedTuple

import onnx_ir as ir

from ptqflow.core.plan import Plan
from ptqflow.graph import edit, roles

# The domain of ONNX Runtime's own operators.
CONTRIB = "com.microsoft"
# ONNX Runtime has a QLinear form of each of these, such as QLinearAdd.
QLINEAR = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")


class DequantizeInputs(NamedTuple):
    """The inputs of a DequantizeLinear."""

    qvalues: ir.Value
    scale: ir.Value
    zero_point: ir.Value


def lower_to_qoperator(model: ir.Model, plan: Plan) -> None:
    editor = edit.Editor(model)
    for node in [node for node in model.graph if plan.precision(node) == "integer"]:
        if node.op_type == "MatMul":
            _lower_matmul(editor, node)
        elif node.op_type in ("Conv", "Gemm", *QLINEAR):
            _lower_to_kernel(editor, node)
        elif roles.moves_values(node):
            # Such a node has one scale on both sides, so it needs neither DQ nor Q.
            node.replace_input_with(0, _source(edit.operand(node)).qvalues)
            for value in node.outputs:
                _drop_quantizer(editor, value)
        if node.domain == CONTRIB:
            model.opset_imports[CONTRIB] = 1
    for node in reversed(model.graph):
        result = node.outputs[0]
        if node.op_type == "DequantizeLinear" and not (result.uses() or result.is_graph_output()):
            editor.remove(node)


def _source(dequantized: ir.Value) -> DequantizeInputs:
    return DequantizeInputs(
        *(edit.operand(edit.producer(dequantized), index) for index in range(3))
    )


def _lower_to_kernel(editor: edit.Editor, node: ir.Node) -> None:
    kind, operands = node.op_type, [_source(value) for value in node.inputs if value is not None]
    # A Gemm's output stays float.
    output_qparams = () if kind == "Gemm" else node.outputs[0].consumers()[0].inputs[1:]
    if kind == "Concat":
        inputs = [*output_qparams, *chain(*operands)]
    else:
        # A layer's third operand is its bias, which comes last and without its scale.
        inputs = [*chain(*operands[:2]), *output_qparams, *(bias.qvalues for bias in operands[2:])]
    node.op_type = "QGemm" if kind == "Gemm" else f"QLinear{kind}"
    node.domain = "" if kind == "Conv" else CONTRIB
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    if output_qparams:
        _drop_quantizer(editor, node.outputs[0])


def _lower_matmul(editor: edit.Editor, node: ir.Node) -> None:
    """Use MatMulInteger, since QLinearMatMul would quantize an output that the plan keeps float."""
    x, w, name = _source(edit.operand(node, 0)), _source(edit.operand(node, 1)), edit.name(node)
    inputs = [x.qvalues, w.qvalues, x.zero_point, w.zero_point]
    product = editor.insert(node, "MatMulInteger", inputs, f"{name}_sums")
    sums = editor.apply(node, "Cast", product.outputs, f"{name}_float", to=ir.DataType.FLOAT)
    scale = editor.apply(node, "Mul", [x.scale, w.scale], f"{name}_scale")
    editor.bypass(node, editor.apply(node, "Mul", [sums, scale], f"{name}_scaled"))
    product.name = name


def _drop_quantizer(editor: edit.Editor, value: ir.Value) -> None:
    (quantizer,) = value.consumers()
    value.type = edit.operand(quantizer, 2).type
    editor.bypass(quantizer, value)
