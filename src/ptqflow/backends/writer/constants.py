"""Replace embedding tables, recurrent matrices and other large constants with integers."""

import numpy as np
import onnx_ir as ir

from ptqflow.backends.writer.blocks import packed, runs_in_blocks
from ptqflow.backends.writer.qoperator import CONTRIB
from ptqflow.core.plan import LayerWeights, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.layer import layers_of
from ptqflow.graph.ties import column_factors

# DynamicQuantizeLSTM takes a scale and a zero point for each matrix, from this input on.
FIRST_LSTM_SCALE = 8
# Row b holds the two signed 4-bit values in byte b. Gather(NIBBLES, bytes) thus unpacks weights.
NIBBLES = np.array([(byte % 16 - 8, byte // 16 - 8) for byte in range(256)], np.float32)


def write_constants(model: ir.Model, plan: Plan) -> bool:
    """Quantize each node's constants. Returns True if this duplicated a constant that is shared."""
    editor, has_copies = edit.Editor(model), False
    for node, constants in constants_of(model.graph).items():
        first = constants[0]
        if (weights := plan.layers.get(first.name)) is None:
            continue
        has_copies |= any(len(constant.value.consumers()) > 1 for constant in constants)
        if plan.precision(node) == "dynamic":
            _write_dynamic_lstm(editor, constants, plan)
        elif first.is_table:
            _TableWriter(editor, first).write(weights, in_blocks=bool(weights.qparams.blocks))
        else:
            for constant in constants:
                _write_unpacked(editor, constant, plan.layers[constant.name])
    return has_copies


def write_tied_tables(model: ir.Model, plan: Plan) -> None:
    """Copy each tied layer's weights into its embedding table. `store_once` merges the copies."""
    if not plan.ties:
        return
    editor, layers = edit.Editor(model), {layer.name: layer for layer in layers_of(model.graph)}
    for node, (table, *_) in constants_of(model.graph).items():
        if (layer := layers.get(plan.ties.get(edit.name(node), ""))) is None:
            continue
        writer, factors = _TableWriter(editor, table), column_factors(table, layer)
        # Smoothing scaled the layer's weight columns, so divide that out of the gathered rows.
        if (factors != 1).any():
            rows = node.outputs[0]
            inverse = editor.constant(f"{node.name}_factors", 1 / factors)
            restored = editor.append_to(rows, "Mul", [inverse], f"{rows.name}_restored")
            _replace_tensor(editor, rows, restored)
        if layer.name in plan.layers:
            writer.write(plan.layers[layer.name], runs_in_blocks(layer, plan))
        else:
            editor.set_constant(node, 0, layer.matrix()[0], f"{node.name}.table")


def _write_unpacked(editor: edit.Editor, constant: Constant, weights: LayerWeights) -> None:
    """Dequantize with Cast and Mul, which a runtime folds into a float constant at load."""
    node, name = constant.node, edit.name(constant.value)
    qvalues = editor.constant(f"{name}_quantized", weights.qvalues.reshape(constant.shape))
    scale = editor.constant(f"{name}_scale", constant.by_row(weights.qparams.scale))
    floats = editor.apply(node, "Cast", [qvalues], f"{name}_codes", to=ir.DataType.FLOAT)
    editor.set_input(node, constant.index, editor.apply(node, "Mul", [floats, scale], name))


def _write_dynamic_lstm(editor: edit.Editor, matrices: list[Constant], plan: Plan) -> None:
    node = matrices[0].node
    # A constant's name in the plan depends on its node, so read the names before editing the node.
    planned = [(matrix.index, matrix.name) for matrix in matrices]
    node.op_type, node.domain = "DynamicQuantizeLSTM", CONTRIB
    editor.graph.opset_imports[CONTRIB] = 1
    node.attributes.pop("layout", None)
    for number, (index, name) in enumerate(planned):
        qvalues, qparams = plan.layers[name].qvalues, plan.layers[name].qparams
        editor.set_input(node, index, editor.constant(name, qvalues.swapaxes(1, 2)))
        for offset, key in enumerate(("scale", "zero_point")):
            # The kernel takes (directions, rows) per channel, and (directions,) per tensor.
            array = np.asarray(getattr(qparams, key))
            array = array[..., 0] if array.shape[1] > 1 else array.reshape(-1)
            position = FIRST_LSTM_SCALE + 2 * number + offset
            editor.set_input(node, position, editor.constant(f"{name}_{key}", array))


def _replace_tensor(editor: edit.Editor, old: ir.Value, new: ir.Value) -> None:
    """Replace `old` with `new`. Keep the old name, since the plan looks up scales by name."""
    name = edit.name(old)
    editor.substitute(old, new, except_in=[edit.producer(new)])
    if new.name != name:
        old.name, new.name = editor.fresh(f"{name}_inner"), name
        new.type, new.shape = old.type, old.shape


class _TableWriter:
    """Gathers rows and their scales before dequantizing, so the table never exists in float."""

    def __init__(self, editor: edit.Editor, table: Constant) -> None:
        self._editor, self._table, self._name = editor, table, edit.name(table.node)
        self._indices = edit.operand(table.node, 1)

    def write(self, weights: LayerWeights, in_blocks: bool) -> None:
        """With `in_blocks`, store the table in MatMulNBits' layout, which a layer can share."""
        table, qparams = self._table, weights.qparams
        qvalues = packed(weights) if in_blocks else weights.qvalues.reshape(table.shape)
        rows = self._op("Gather", self._constant("quantized", qvalues), self._indices)
        lookup, zero_point = edit.producer(rows), qparams.zero_point.astype(np.float32)
        # `block_axes` counts the last axes of `rows`, over which a block's scale is broadcast.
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
        rows = self._op("Mul", rows, self._gathered("scale", qparams.stored_scale, block_axes))
        if in_blocks:
            rows = self._join_blocks(rows, qvalues[0].size * 8 // qparams.scheme.bits)
        _replace_tensor(self._editor, table.node.outputs[0], rows)
        self._editor.remove(table.node)
        lookup.name = self._name

    def _gathered(self, key: str, array: np.ndarray, block_axes: int) -> ir.Value:
        """Gather the rows' scales or zero points, in a shape that broadcasts against the rows."""
        if (array == array.flat[0]).all():
            return self._constant(key, np.asarray(array.flat[0], np.float32))
        stored = array[0] if block_axes else self._table.by_row(array)
        gathered = self._op("Gather", self._constant(key, stored), self._indices)
        if array.dtype == np.float16:
            gathered = self._op("Cast", gathered, to=ir.DataType.FLOAT)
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
