"""The quantized and float data types, by the names that settings and stored files use."""

from typing import NamedTuple

import onnx_ir as ir


class DataType(NamedTuple):
    bits: int
    signed: bool
    # The numpy type that holds its values in a plan.
    storage: str
    onnx: ir.DataType
    # The first opset whose per-channel DequantizeLinear (or Conv, for floats) takes this type.
    min_opset: int


DTYPES = {
    "int4": DataType(4, True, "int8", ir.DataType.INT4, 21),
    "int8": DataType(8, True, "int8", ir.DataType.INT8, 13),
    "uint8": DataType(8, False, "uint8", ir.DataType.UINT8, 13),
    "int16": DataType(16, True, "int16", ir.DataType.INT16, 21),
    "uint16": DataType(16, False, "uint16", ir.DataType.UINT16, 21),
    # E4M3, which numpy lacks. float16 holds all of its values exactly.
    "float8": DataType(8, True, "float16", ir.DataType.FLOAT8E4M3FN, 19),
    "float16": DataType(16, True, "float16", ir.DataType.FLOAT16, 1),
    "bfloat16": DataType(16, True, "bfloat16", ir.DataType.BFLOAT16, 22),
    "float32": DataType(32, True, "float32", ir.DataType.FLOAT, 1),
}
