"""Find connected integer nodes that lose more time at their borders than they gain inside."""

from collections.abc import Iterator

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.planning.costs import CONVERSION, ELEMENT_PASS, NEGLIGIBLE, Costs
from ptqflow.planning.plan import Placement
from ptqflow.planning.target import Target


def losing_layers(
    graph: ir.Graph, placement: Placement, target: Target, costs: Costs
) -> list[Layer]:
    losing = []
    for island in _islands(graph, placement):
        layers = [layer for node in island if (layer := Layer.of(node))]
        saving = sum(map(costs.saving, layers)) + sum(
            ELEMENT_PASS * costs.size(node.outputs[0])
            for node in island
            if not Layer.of(node) and not roles.clamp_bounds(node)
        )
        conversion = max((CONVERSION[layer.channel_axis] for layer in layers), default=0)
        cost = conversion * sum(map(costs.size, _border(island, target)))
        if cost - saving > NEGLIGIBLE:
            losing += layers
    return losing


def _islands(graph: ir.Graph, placement: Placement) -> Iterator[dict[ir.Node, None]]:
    remaining = {node: None for node in graph if placement[edit.name(node)].precision == "integer"}
    while remaining:
        members = [remaining.popitem()[0]]
        for node in members:
            for value in (*roles.data_inputs(node), *node.outputs):
                for neighbour in (value.producer(), *value.consumers()):
                    if neighbour is not None and neighbour in remaining:
                        del remaining[neighbour]
                        members.append(neighbour)
        yield dict.fromkeys(members)


def _border(island: dict[ir.Node, None], target: Target) -> list[ir.Value]:
    entering = (v for node in island for v in roles.data_inputs(node) if v.producer() not in island)
    leaving = (
        value
        for node in island
        if target.gives_codes(node)
        for value in node.outputs
        if value.is_graph_output() or any(n not in island for n in value.consumers())
    )
    return list(dict.fromkeys((*entering, *leaving)))
