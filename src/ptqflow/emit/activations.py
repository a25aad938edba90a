"""Put each planned tensor on its grid, in the patterns that the target fuses.

1. A Relu or Clip that its grid makes redundant is dropped.
2. An integer node's result is read through its grid by everyone. A float node's result is read
   through it by integer nodes only.

For ONNX Runtime's kernels also:

3. An integer HardSigmoid is an Add whose grid does the clipping, read back at another scale.
4. A float layer that reads dequantized values gets a Sum of one input in front. Otherwise ONNX
   Runtime quantizes its weights on loading, per tensor and unasked.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.emit.loading import fence_dilated_pools, fence_int8_from_floats, is_dequantized
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.numerics.grid import Grid, Scheme, exact_step
from ptqflow.planning.plan import Plan
from ptqflow.planning.policies import gives_codes
from ptqflow.planning.targets import TARGETS, Policy


def quantize_activations(model: ir.Model, plan: Plan) -> None:
    graph, editor = model.graph, edit.Editor(model)
    policy = TARGETS[plan.target].policy
    integer = {node for node in graph if plan.precision(node) == "integer"}
    unfused = [layer for n in graph if n not in integer and (layer := Layer.of(n))]
    grids = {v: plan.grids[name] for name, v in edit.values_of(graph).items() if name in plan.grids}
    for node in [node for node in graph if node in integer]:
        bounds, result = roles.clamp_bounds(node), node.outputs[0]
        if policy != "kernels":
            _quantize_constants(editor, node, plan.grids)
        elif bounds and grids[result].clamps_to(*bounds):
            del grids[result]
            editor.bypass(node, edit.operand(node))
        elif node.op_type in ("Add", "Mul"):
            _quantize_exactly(editor, node, grids[result].scheme)
    for value, grid in grids.items():
        _round_trip(editor, value, grid, integer, policy)
    fence_dilated_pools(editor)
    if policy != "kernels":
        return
    fence_int8_from_floats(editor, plan)
    for layer in unfused:
        if is_dequantized(layer.input) and _could_fuse(layer, plan):
            fence = editor.apply(layer.node, "Sum", [layer.input], f"{layer.name}_float_input")
            layer.node.replace_input_with(1 - layer.weight_index, fence)


def grid_constants(editor: edit.Editor, name: str, grid: Grid) -> list[ir.Value]:
    scale, zero_point = (
        a.reshape(-1) if a.size > 1 else a.reshape(()) for a in (grid.scale, grid.zero_point)
    )
    return [
        editor.constant(f"{name}_scale", scale),
        editor.constant(f"{name}_zero_point", zero_point),
    ]


def _round_trip(
    editor: edit.Editor, value: ir.Value, grid: Grid, integer: set[ir.Node], policy: Policy
) -> None:
    name, maker, uses = edit.name(value), value.producer(), list(value.uses())
    reading = writing = grid_constants(editor, name, grid)
    if maker in integer and maker.op_type == "HardSigmoid" and policy == "kernels":
        writing = _hard_sigmoid_as_add(editor, maker, grid)
    codes = editor.append_to(value, "QuantizeLinear", writing, f"{name}_quantized")
    rounded = editor.append_to(codes, "DequantizeLinear", reading, f"{name}_dequantized")
    is_coded = maker in integer and gives_codes(maker, policy)
    spare = [use.node for use in uses if not is_coded and use.node not in integer]
    if is_coded:
        editor.substitute(value, rounded, spare=[edit.producer(codes)])
    for node, index in uses:
        if node not in spare:
            measuring = edit.kind(node) in roles.MEASURING
            node.replace_input_with(index, codes if measuring else rounded)


def _hard_sigmoid_as_add(editor: edit.Editor, node: ir.Node, grid: Grid) -> list[ir.Value]:
    """clip(alpha x + beta, 0, 1) is alpha clip(x + beta / alpha, 0, 1 / alpha)."""
    alpha, beta = roles.hard_sigmoid_terms(node)
    node.op_type = "Add"
    node.attributes.clear()
    editor.set_constant(node, 1, np.float32(beta / alpha), f"{node.name}_offset")
    _quantize_exactly(editor, node, grid.scheme)
    return grid_constants(editor, edit.name(node), grid.scheme.fit(0, 1 / alpha))


def _quantize_exactly(editor: edit.Editor, node: ir.Node, scheme: Scheme) -> None:
    middle = np.asarray(scheme.middle, scheme.storage)
    grids = {
        edit.name(value): Grid(scheme, np.asarray(exact_step(array), np.float32), middle)
        for value in node.inputs
        if value is not None and (array := edit.constant(value)) is not None
    }
    _quantize_constants(editor, node, grids)


def _quantize_constants(editor: edit.Editor, node: ir.Node, grids: dict[str, Grid]) -> None:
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


def _could_fuse(layer: Layer, plan: Plan) -> bool:
    if layer.channel_axis == -1:
        return plan.placement[layer.name].precision != "dynamic"
    ahead = [layer.output]
    for value in ahead:
        for reader in value.consumers():
            if reader.op_type == "QuantizeLinear":
                return True
            if roles.moves_values(reader) or roles.clamp_bounds(reader):
                ahead += reader.outputs
    return False
