"""Build and read QuantizeLinear and DequantizeLinear (Q/DQ) nodes."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from ptqflow.core.dtypes import DTYPES
from ptqflow.core.quant_params import IntegerType, QuantParams, Scheme
from ptqflow.graph import edit, roles


def qparams_constants(editor: edit.Editor, name: str, qparams: QuantParams) -> list[ir.Value]:
    zero_point = qparams.zero_point.astype(DTYPES[qparams.scheme.dtype].onnx.numpy())
    arrays = {f"{name}_scale": qparams.scale, f"{name}_zero_point": zero_point}
    return [editor.constant(key, a.reshape(-1 if a.size > 1 else ())) for key, a in arrays.items()]


def quantize_constants(
    editor: edit.Editor, node: ir.Node, tensor_qparams: Mapping[str, QuantParams]
) -> None:
    constants = [value for value in roles.data_constants(node) if value.name in tensor_qparams]
    for index, value in enumerate(node.inputs):
        if value in constants and (array := edit.constant(value)) is not None:
            name, qparams = f"{node.name}_constant", tensor_qparams[edit.name(value)]
            editor.set_input(node, index, dequantized_constant(editor, node, name, array, qparams))


def dequantized_constant(
    editor: edit.Editor, consumer: ir.Node, name: str, array: ArrayLike, qparams: QuantParams
) -> ir.Value:
    qvalues = editor.constant(name, qparams.quantize(array))
    inputs = [qvalues, *qparams_constants(editor, name, qparams)]
    return editor.apply(consumer, "DequantizeLinear", inputs, f"{name}_dequantized")


def round_trip(
    editor: edit.Editor, consumer: ir.Node, value: ir.Value, qparams: edit.Inputs
) -> ir.Value:
    """Add a Q/DQ pair before `consumer`. `qparams` holds the scale and the zero point."""
    name = value.name
    qvalues = editor.apply(consumer, "QuantizeLinear", [value, *qparams], f"{name}_quantized")
    return editor.apply(consumer, "DequantizeLinear", [qvalues, *qparams], f"{name}_dequantized")


def qparams_of(node: ir.Node) -> QuantParams:
    scale, zero_point = (np.asarray(edit.constant(value)) for value in node.inputs[1:])
    return QuantParams(Scheme(cast(IntegerType, zero_point.dtype.name), False), scale, zero_point)


def is_dequantized(value: ir.Value) -> bool:
    while roles.moves_values(value.producer()):
        value = edit.operand(edit.producer(value))
    return edit.kind(value.producer()) == "DequantizeLinear"


def quantized_type(node: ir.Node) -> ir.DataType | None:
    zero_point = edit.optional(node, 2)
    return None if zero_point is None else zero_point.dtype
