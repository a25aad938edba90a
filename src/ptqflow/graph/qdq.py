"""The pieces of which Q/DQ graphs are made."""

from collections.abc import Mapping

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.numerics.grid import Grid


def grid_constants(editor: edit.Editor, name: str, grid: Grid) -> list[ir.Value]:
    scale, zero_point = (
        a.reshape(-1) if a.size > 1 else a.reshape(()) for a in (grid.scale, grid.zero_point)
    )
    return [
        editor.constant(f"{name}_scale", scale),
        editor.constant(f"{name}_zero_point", zero_point),
    ]


def quantize_constants(editor: edit.Editor, node: ir.Node, grids: Mapping[str, Grid]) -> None:
    """Store as codes each constant operand that has a grid."""
    if node.op_type not in roles.COMBINING:
        return
    for index, value in enumerate(node.inputs):
        if value and (array := edit.constant(value)) is not None and value.name in grids:
            name, grid = f"{node.name}_constant", grids[edit.name(value)]
            inputs = [
                editor.constant(name, grid.quantize(array)),
                *grid_constants(editor, name, grid),
            ]
            exact = editor.apply(node, "DequantizeLinear", inputs, f"{name}_dequantized")
            editor.set_input(node, index, exact)


def is_dequantized(value: ir.Value) -> bool:
    while roles.moves_values(value.producer()):
        value = edit.operand(edit.producer(value))
    return edit.kind(value.producer()) == "DequantizeLinear"
