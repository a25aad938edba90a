"""Put each planned tensor on its grid.

An integer node's result is read through its grid by everyone. A float node's result is read
through it by integer nodes only.
"""

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import grid_constants
from ptqflow.numerics.grid import Grid
from ptqflow.planning.plan import Plan
from ptqflow.planning.target import Target
from ptqflow.targets import TARGETS


def quantize_activations(model: ir.Model, plan: Plan) -> None:
    graph, editor, target = model.graph, edit.Editor(model), TARGETS[plan.target]
    integer = {node for node in graph if plan.precision(node) == "integer"}
    grids = {v: plan.grids[name] for name, v in edit.values_of(graph).items() if name in plan.grids}
    for node in [node for node in graph if node in integer]:
        target.adapt_node(editor, node, grids, plan)
    for value, grid in grids.items():
        _round_trip(editor, value, grid, integer, target)
    target.finish_activations(editor, plan)


def _round_trip(
    editor: edit.Editor, value: ir.Value, grid: Grid, integer: set[ir.Node], target: Target
) -> None:
    name, producer, uses = edit.name(value), value.producer(), list(value.uses())
    reading = writing = grid_constants(editor, name, grid)
    if producer in integer and (own := target.adapt_result(editor, producer, grid)) is not grid:
        writing = grid_constants(editor, edit.name(producer), own)
    codes = editor.append_to(value, "QuantizeLinear", writing, f"{name}_quantized")
    rounded = editor.append_to(codes, "DequantizeLinear", reading, f"{name}_dequantized")
    is_coded = producer in integer and target.gives_codes(producer)
    if is_coded:
        editor.substitute(value, rounded, except_in=[edit.producer(codes)])
    for node, index in uses:
        if is_coded or node in integer:
            reads_shape = edit.kind(node) in roles.SHAPE_OPERATORS
            node.replace_input_with(index, codes if reads_shape else rounded)
