"""Give every node a precision, and the reason for it.

Layers are decided first. For ONNX Runtime, a node between them is integer only if it has a kernel,
its input is already on a grid, and its result is on its way to an integer layer. So nothing is
rounded for its own sake, and outputs, normalizations, Softmax, GELU and attention masks stay float
as a whole. The other targets' policies are in policies.py.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED, Layer, layers_of
from ptqflow.numerics.grid import exact_step
from ptqflow.planning.costs import Costs
from ptqflow.planning.half import place_half
from ptqflow.planning.islands import losing_layers
from ptqflow.planning.joined import spare_joined_outputs
from ptqflow.planning.layer_rules import place_layers
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Decision, Placement
from ptqflow.planning.policies import gives_codes, place_for_inputs, place_throughout
from ptqflow.planning.recurrent import place_lstm
from ptqflow.planning.selection import Selection
from ptqflow.planning.targets import Target


def place(
    model: ir.Model,
    target: Target,
    options: QuantizeOptions,
    statistics: Statistics | None = None,
    keep_float: Mapping[str, str] | None = None,
) -> Placement:
    """`keep_float` maps further node names to the reason that they stay float."""
    graph, layers = model.graph, layers_of(model.graph)
    selection = Selection(graph, options)
    barred = selection.ruled_out() | dict(keep_float or {})
    decided = place_layers(graph, layers, target, selection, statistics)
    decided |= spare_joined_outputs(graph, decided, target, selection, statistics or {})
    decided |= {name: Decision("float", reason) for name, reason in barred.items()}
    for node in graph:
        if edit.name(node) in decided:
            continue
        own = selection.options(node)
        if edit.kind(node) == "LSTM":
            decided[edit.name(node)] = place_lstm(node, own)
        elif own.mode == "float":
            decided[edit.name(node)] = Decision("float", "its mode is float")
        elif reason := _obstacle(node, target, statistics):
            decided[edit.name(node)] = Decision("float", reason)
    if target.policy == "kernels":
        placement = _place_for_kernels(graph, decided, selection, Costs(statistics))
    else:
        by_policy = place_for_inputs if target.policy == "inputs" else place_throughout
        placement = by_policy(graph, decided)
    for layer in layers:
        if layer.bias_add is not None:
            rounds = target.policy == "throughout" and placement[layer.name].precision == "integer"
            placement[edit.name(layer.bias_add)] = Decision(
                "integer" if rounds else "float", f"the bias of {layer.name}"
            )
    return placement | place_half(model, placement, selection, statistics or {})


def _place_for_kernels(
    graph: ir.Graph, decided: Placement, selection: Selection, costs: Costs
) -> Placement:
    placement = _spread(graph, decided, costs)
    losing = [
        x.name for x in losing_layers(graph, placement, costs) if not selection.is_fixed(x.node)
    ]
    reason = "converting to and from integers here would cost more time than it saves"
    spared = dict.fromkeys(losing, Decision("float", reason))
    return _spread(graph, decided | spared, costs) if spared else placement


def _obstacle(node: ir.Node, target: Target, statistics: Statistics | None) -> str | None:
    """Why a node that is no layer cannot be integer, whatever surrounds it."""
    kind = edit.kind(node)
    if kind in WEIGHTED:
        constants = [v for v in node.inputs[:2] if v is not None and v.const_value is not None]
        return "its weights are no float32 matrix" if constants else "has no constant weights"
    if any(edit.subgraphs(node)):
        return "the bodies of If, Loop and Scan are not quantized"
    if not (kind in target.operators or roles.moves_values(node) or roles.clamp_bounds(node)):
        return f"no integer kernel for this {kind}"
    for value in (*roles.data_inputs(node), *node.outputs):
        if statistics is None:
            is_float = value.dtype == ir.DataType.FLOAT and value.const_value is None
        else:
            is_float = edit.name(value) in statistics
        if not is_float:
            return "does not compute on float32 activations"
        if statistics and statistics[edit.name(value)].non_finite:
            return "NaN or infinity passes through it"
    return _operand_obstacle(node, target)


def _operand_obstacle(node: ir.Node, target: Target) -> str | None:
    arrays = [array for array in map(edit.constant, node.inputs) if array is not None]
    if not all(np.isfinite(array).all() for array in arrays):
        return None if roles.clamp_bounds(node) else "its constant holds NaN or infinity"
    if target.policy == "throughout":
        return None
    # An added vector may be a mask, whose size would crush the other term.
    adds_a_vector = node.op_type == "Add" and any(array.size != 1 for array in arrays)
    if adds_a_vector or (node.op_type == "Mul" and None in map(exact_step, arrays)):
        return "one grid would not hold its constant exactly"
    if node.op_type == "Concat" and arrays:
        return "joins a constant"
    if node.op_type == "AveragePool":
        dilated = any(step != 1 for step in edit.attribute(node, "dilations", ()))
        if dilated or edit.attribute(node, "ceil_mode"):
            return "the integer kernel pools other windows"
    if node.op_type == "HardSigmoid" and roles.hard_sigmoid_terms(node)[0] <= 0:
        return "its slope is not positive"
    return None


def _spread(graph: ir.Graph, decided: Placement, costs: Costs) -> Placement:
    wanted: set[ir.Value] = set()
    for node in reversed(graph):
        decision = decided.get(edit.name(node))
        if decision.precision == "integer" if decision else wanted.intersection(node.outputs):
            wanted.update(roles.data_inputs(node))

    placement: Placement = {}
    on_grid: set[ir.Value] = set()
    for node in graph:
        decision = decided.get(edit.name(node)) or _follow(node, on_grid, wanted, costs)
        placement[edit.name(node)] = decision
        if decision.precision == "integer" and gives_codes(node, "kernels"):
            on_grid.update(node.outputs)
    return placement


def _follow(node: ir.Node, on_grid: set[ir.Value], wanted: set[ir.Value], costs: Costs) -> Decision:
    sources = roles.data_inputs(node)
    if roles.clamp_bounds(node):
        maker = sources[0].producer()
        fusing = Layer.of(maker) or edit.kind(maker) in ("Add", "Mul")
        if fusing and sources[0] in on_grid and edit.only_reader(sources[0]):
            return Decision("integer", "the grid of the node before it does the clamping")
        return Decision("float", "no integer node before it can do the clamping")
    if not wanted.intersection(node.outputs):
        return Decision("float", "no integer layer reads its result")
    sizes = [costs.size(value) for value in sources]
    ready = sum(size for size, value in zip(sizes, sources, strict=True) if value in on_grid)
    if not on_grid.intersection(sources) or 2 * ready < sum(sizes):
        return Decision("float", "its input is float")
    return Decision("integer", "lies between integer layers")
