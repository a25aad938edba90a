"""Replace tables, recurrent matrices and other large constants with planned codes."""

import numpy as np
import onnx_ir as ir

from ptqflow.backends.writer.blocks import packed, runs_in_blocks
from ptqflow.backends.writer.dynamic import write_dynamic_lstm
from ptqflow.core.plan import LayerWeights, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.layer import layers_of
from ptqflow.graph.ties import column_factors

FLOAT = ir.DataType.FLOAT
# The two signed codes in each byte.
NIBBLES = np.array([(byte % 16 - 8, byte // 16 - 8) for byte in range(256)], np.float32)


def write_constants(model: ir.Model, plan: Plan) -> bool:
    """Each node gets codes of its own. Returns whether some had shared their floats."""
    editor, were_shared = edit.Editor(model), False
    for node, own in constants_of(model.graph).items():
        if own[0].name not in plan.layers:
            continue
        were_shared |= any(len(constant.value.consumers()) > 1 for constant in own)
        if plan.precision(node) == "dynamic":
            write_dynamic_lstm(editor, own, plan)
        elif own[0].is_table:
            weights = plan.layers[own[0].name]
            _Lookup(editor, own[0]).write(weights, bool(weights.qparams.blocks))
        else:
            for constant in own:
                _write_unpacked(editor, constant, plan.layers[constant.name])
    return were_shared


def write_tied_tables(model: ir.Model, plan: Plan) -> None:
    """Each gets a copy of what its layer will hold, which `store_once` then merges with that."""
    if not plan.ties:
        return
    editor, layers = edit.Editor(model), {x.name: x for x in layers_of(model.graph)}
    for node, own in constants_of(model.graph).items():
        if (layer := layers.get(plan.ties.get(edit.name(node), ""))) is None:
            continue
        lookup, factors = _Lookup(editor, own[0]), column_factors(own[0], layer)
        if (factors != 1).any():
            rows = node.outputs[0]
            inverse = editor.constant(f"{node.name}_factors", 1 / factors)
            restored = editor.append_to(rows, "Mul", [inverse], f"{rows.name}_restored")
            _take_place(editor, rows, restored)
        if layer.name in plan.layers:
            lookup.write(plan.layers[layer.name], runs_in_blocks(layer, plan))
        else:
            editor.set_constant(node, 0, layer.matrix()[0], f"{node.name}.table")


def _take_place(editor: edit.Editor, old: ir.Value, new: ir.Value) -> None:
    """With its name, by which the plan has its grid."""
    name = edit.name(old)
    editor.substitute(old, new, except_in=[edit.producer(new)])
    if new.name != name:
        old.name, new.name = editor.fresh(f"{name}_inner"), name
        new.type, new.shape = old.type, old.shape


def _write_unpacked(editor: edit.Editor, constant: Constant, weights: LayerWeights) -> None:
    """A runtime folds Cast and Mul as it loads them."""
    node, name = constant.node, edit.name(constant.value)
    qvalues = editor.constant(f"{name}_quantized", weights.qvalues.reshape(constant.shape))
    scale = editor.constant(f"{name}_scale", constant.by_row(weights.qparams.scale))
    steps = editor.apply(node, "Cast", [qvalues], f"{name}_codes", to=FLOAT)
    editor.set_input(node, constant.index, editor.apply(node, "Mul", [steps, scale], name))


class _Lookup:
    """Gathers a table's codes and scales, and only then turns them into floats."""

    def __init__(self, editor: edit.Editor, table: Constant) -> None:
        self._editor, self._table, self._name = editor, table, edit.name(table.node)
        self._indices = edit.operand(table.node, 1)

    def write(self, weights: LayerWeights, in_blocks: bool) -> None:
        table, qparams = self._table, weights.qparams
        qvalues = packed(weights) if in_blocks else weights.qvalues.reshape(table.shape)
        rows = self._op("Gather", self._constant("quantized", qvalues), self._indices)
        lookup, zero_point = edit.producer(rows), qparams.zero_point.astype(np.float32)
        if in_blocks and qparams.scheme.bits == 4:
            places = self._op("Cast", rows, to=ir.DataType.INT32)
            rows, inner = self._op("Gather", self._constant("nibbles", NIBBLES), places), 2
        else:
            rows, inner = self._op("Cast", rows, to=FLOAT), int(in_blocks)
            zero_point += in_blocks * (128 - qparams.scheme.middle)
        if zero_point.any():
            rows = self._op("Sub", rows, self._terms("zero_point", zero_point, inner))
        rows = self._op("Mul", rows, self._terms("scale", qparams.scale, inner))
        if in_blocks:
            rows = self._joined(rows, qvalues[0].size * 8 // qparams.scheme.bits)
        _take_place(self._editor, table.node.outputs[0], rows)
        self._editor.remove(table.node)
        lookup.name = self._name

    def _terms(self, key: str, terms: np.ndarray, inner: int) -> ir.Value:
        """Those of the rows that are looked up. A block's codes lie along `inner` axes."""
        if (terms == terms.flat[0]).all():
            return self._constant(key, terms.flat[0])
        stored = terms[0] if inner else self._table.by_row(terms)
        own = self._op("Gather", self._constant(key, stored), self._indices)
        axes = self._constant("axes", np.arange(-inner, 0, dtype=np.int64)) if inner else None
        return self._op("Unsqueeze", own, axes) if axes else own

    def _joined(self, blocks: ir.Value, width: int) -> ir.Value:
        def ints(number: int) -> ir.Value:
            return self._constant("length", np.array([number], np.int64))

        shape = self._op("Concat", self._op("Shape", self._indices), ints(width), axis=0)
        rows, wanted = self._op("Reshape", blocks, shape), self._table.shape[1]
        return rows if width == wanted else self._op("Slice", rows, ints(0), ints(wanted), ints(-1))

    def _constant(self, key: str, array: np.ndarray) -> ir.Value:
        return self._editor.constant(f"{self._table.value.name}_{key}", array)

    def _op(self, kind: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        wish = f"{self._name}_{kind.lower()}"
        return self._editor.apply(self._table.node, kind, inputs, wish, **attributes)
