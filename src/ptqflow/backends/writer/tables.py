"""Write a quantized embedding lookup with standard operators.

The rows and their scales are gathered first and dequantized afterwards, so the whole table never
exists in float.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.backends.writer.blocks import packed
from ptqflow.core.plan import LayerWeights
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant

# For each byte, the two signed 4-bit values that it holds. A Gather from this unpacks bytes.
NIBBLES = np.array([(byte % 16 - 8, byte // 16 - 8) for byte in range(256)], np.float32)


def replace_tensor(editor: edit.Editor, old: ir.Value, new: ir.Value) -> None:
    """`new` takes over the name too, because the plan finds scales and zero points by name."""
    name = edit.name(old)
    editor.substitute(old, new, except_in=[edit.producer(new)])
    if new.name != name:
        old.name, new.name = editor.fresh(f"{name}_inner"), name
        new.type, new.shape = old.type, old.shape


class TableWriter:
    def __init__(self, editor: edit.Editor, table: Constant) -> None:
        self._editor, self._table, self._name = editor, table, edit.name(table.node)
        self._indices = edit.operand(table.node, 1)

    def write(self, weights: LayerWeights, in_blocks: bool) -> None:
        """With `in_blocks`, the table has MatMulNBits' layout, so a tied layer can share it."""
        table, qparams = self._table, weights.qparams
        qvalues = packed(weights) if in_blocks else weights.qvalues.reshape(table.shape)
        rows = self._op("Gather", self._constant("quantized", qvalues), self._indices)
        lookup, zero_point = edit.producer(rows), qparams.zero_point.astype(np.float32)
        # `block_axes` counts the trailing axes of `rows` that lie inside one block.
        if in_blocks and qparams.scheme.bits == 4:
            packed_bytes = self._op("Cast", rows, to=ir.DataType.INT32)
            rows = self._op("Gather", self._constant("nibbles", NIBBLES), packed_bytes)
            block_axes = 2
        else:
            rows, block_axes = self._op("Cast", rows, to=ir.DataType.FLOAT), int(in_blocks)
            if in_blocks:  # Packed values are unsigned.
                zero_point += 128 - qparams.scheme.middle
        if zero_point.any():
            rows = self._op("Sub", rows, self._gathered("zero_point", zero_point, block_axes))
        rows = self._op("Mul", rows, self._gathered("scale", qparams.scale, block_axes))
        if in_blocks:
            rows = self._join_blocks(rows, qvalues[0].size * 8 // qparams.scheme.bits)
        replace_tensor(self._editor, table.node.outputs[0], rows)
        self._editor.remove(table.node)
        lookup.name = self._name

    def _gathered(self, key: str, array: np.ndarray, block_axes: int) -> ir.Value:
        """Gather the rows' scales or zero points, in a shape that broadcasts against the rows."""
        if (array == array.flat[0]).all():
            return self._constant(key, array.flat[0])
        stored = array[0] if block_axes else self._table.by_row(array)
        gathered = self._op("Gather", self._constant(key, stored), self._indices)
        if not block_axes:
            return gathered
        axes = self._constant("axes", np.arange(-block_axes, 0, dtype=np.int64))
        return self._op("Unsqueeze", gathered, axes)

    def _join_blocks(self, blocks: ir.Value, padded_width: int) -> ir.Value:
        """Flatten each row's blocks, and cut off the padding of the last block."""

        def ints(number: int) -> ir.Value:
            return self._constant("length", np.array([number], np.int64))

        shape = self._op("Concat", self._op("Shape", self._indices), ints(padded_width), axis=0)
        rows, width = self._op("Reshape", blocks, shape), self._table.shape[1]
        if width == padded_width:
            return rows
        return self._op("Slice", rows, ints(0), ints(width), ints(-1))

    def _constant(self, key: str, array: np.ndarray) -> ir.Value:
        return self._editor.constant(f"{self._table.value.name}_{key}", array)

    def _op(self, kind: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        name = f"{self._name}_{kind.lower()}"
        return self._editor.apply(self._table.node, kind, inputs, name, **attributes)
