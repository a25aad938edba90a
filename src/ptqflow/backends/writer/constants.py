"""Replace embedding tables, recurrent matrices and other large constants with integers."""

import onnx_ir as ir

from ptqflow.backends.writer.blocks import runs_in_blocks
from ptqflow.backends.writer.dynamic import write_dynamic_lstm
from ptqflow.backends.writer.tables import TableWriter, replace_tensor
from ptqflow.core.plan import LayerWeights, Plan
from ptqflow.graph import edit
from ptqflow.graph.constants import Constant, constants_of
from ptqflow.graph.layer import layers_of
from ptqflow.graph.ties import column_factors


def write_constants(model: ir.Model, plan: Plan) -> bool:
    """Give each node its own quantized copy. Returns whether a shared constant was copied."""
    editor, has_copies = edit.Editor(model), False
    for node, constants in constants_of(model.graph).items():
        first = constants[0]
        if first.name not in plan.layers:
            continue
        has_copies |= any(len(constant.value.consumers()) > 1 for constant in constants)
        if plan.precision(node) == "dynamic":
            write_dynamic_lstm(editor, constants, plan)
        elif first.is_table:
            weights = plan.layers[first.name]
            TableWriter(editor, first).write(weights, in_blocks=bool(weights.qparams.blocks))
        else:
            for constant in constants:
                _write_unpacked(editor, constant, plan.layers[constant.name])
    return has_copies


def write_tied_tables(model: ir.Model, plan: Plan) -> None:
    """Give each tied table a copy of its layer's weights. `store_once` later merges the two."""
    if not plan.ties:
        return
    editor, layers = edit.Editor(model), {layer.name: layer for layer in layers_of(model.graph)}
    for node, (table, *_) in constants_of(model.graph).items():
        if (layer := layers.get(plan.ties.get(edit.name(node), ""))) is None:
            continue
        writer, factors = TableWriter(editor, table), column_factors(table, layer)
        # A rescale multiplied the layer's columns, so the gathered rows must be divided again.
        if (factors != 1).any():
            rows = node.outputs[0]
            inverse = editor.constant(f"{node.name}_factors", 1 / factors)
            restored = editor.append_to(rows, "Mul", [inverse], f"{rows.name}_restored")
            replace_tensor(editor, rows, restored)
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
