"""The pieces of which Q/DQ graphs are made."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from ptqflow.core.dtypes import DTYPES
from ptqflow.core.quant_params import IntegerType, QuantParams, Scheme
from ptqflow.graph import edit, roles


def qparams_constants(editor: edit.Editor, name: str, qparams: QuantParams) -> list[ir.Value]:
    scale, zero_point = (
        a.reshape(-1) if a.size > 1 else a.reshape(()) for a in (qparams.scale, qparams.zero_point)
    )
    dtype = DTYPES[qparams.scheme.dtype].onnx.numpy()
    return [
        editor.constant(f"{name}_scale", scale),
        editor.constant(f"{name}_zero_point", zero_point.astype(dtype)),
    ]


def quantize_constants(
    editor: edit.Editor, node: ir.Node, tensor_qparams: Mapping[str, QuantParams]
) -> None:
    """Store as codes each constant operand that has a grid."""
    constants = [value for value in roles.data_constants(node) if value.name in tensor_qparams]
    for index, value in enumerate(node.inputs):
        if value in constants and (array := edit.constant(value)) is not None:
            name, qparams = f"{node.name}_constant", tensor_qparams[edit.name(value)]
            editor.set_input(node, index, dequantized_constant(editor, node, name, array, qparams))


def dequantized_constant(
    editor: edit.Editor, reader: ir.Node, name: str, array: ArrayLike, qparams: QuantParams
) -> ir.Value:
    inputs = [
        editor.constant(name, qparams.quantize(array)),
        *qparams_constants(editor, name, qparams),
    ]
    return editor.apply(reader, "DequantizeLinear", inputs, f"{name}_dequantized")


def round_trip(
    editor: edit.Editor, reader: ir.Node, value: ir.Value, qparams: Sequence[ir.Value | None]
) -> ir.Value:
    """A Q/DQ pair ahead of `reader`. `grid` has the scale and the zero point."""
    qvalues = editor.apply(reader, "QuantizeLinear", [value, *qparams], f"{value.name}_quantized")
    return editor.apply(
        reader, "DequantizeLinear", [qvalues, *qparams], f"{value.name}_dequantized"
    )


def qparams_of(node: ir.Node) -> QuantParams:
    """That of an integer QuantizeLinear or DequantizeLinear."""
    scale, zero_point = (np.asarray(edit.constant(value)) for value in node.inputs[1:])
    return QuantParams(Scheme(cast(IntegerType, zero_point.dtype.name), False), scale, zero_point)


def is_dequantized(value: ir.Value) -> bool:
    while roles.moves_values(value.producer()):
        value = edit.operand(edit.producer(value))
    return edit.kind(value.producer()) == "DequantizeLinear"


def quantized_type(node: ir.Node) -> ir.DataType | None:
    """Of a QuantizeLinear or DequantizeLinear. One that came with the model may not say."""
    zero_point = edit.optional(node, 2)
    return None if zero_point is None else zero_point.dtype
