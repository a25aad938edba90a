"""Which tensors an integer node reads and writes as codes, under each target's policy."""

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer, layer_behind
from ptqflow.planning.plan import Decision, Placement
from ptqflow.planning.targets import Policy


def gives_codes(node: ir.Node, policy: Policy) -> bool:
    if policy == "kernels":
        return node.op_type not in ("Gemm", "MatMul")
    return policy == "throughout"


def coded_values(node: ir.Node, policy: Policy) -> list[ir.Value]:
    if policy == "inputs" and (residual := _residual(node)):
        return [residual[1]]
    return [*roles.data_inputs(node), *(node.outputs if gives_codes(node, policy) else ())]


def is_inside_a_fusion(value: ir.Value) -> bool:
    """Compilers for chips expect a layer, its bias and its clamp with no rounding between."""
    maker = value.producer()
    if (layer := Layer.of(maker)) and layer.output is not value:
        return True
    fusing = layer or edit.kind(maker) == "Add"
    return bool(fusing and roles.clamp_bounds(edit.only_reader(value)))


def place_for_inputs(graph: ir.Graph, decided: Placement) -> Placement:
    """TensorRT fuses a Conv with the Add behind it only if the skip input comes as codes too."""
    placement = {}
    for node in graph:
        decision = Decision("float", "the runtime moves the grids around it")
        if (residual := _residual(node)) and decided[residual[0].name].precision == "integer":
            decision = Decision("integer", f"the residual of {residual[0].name}")
        placement[edit.name(node)] = decided.get(edit.name(node), decision)
    return placement


def place_throughout(graph: ir.Graph, decided: Placement) -> Placement:
    everywhere = Decision("integer", "the target computes on integers throughout")
    return {name: decided.get(name, everywhere) for name in map(edit.name, graph)}


def _residual(node: ir.Node) -> tuple[Layer, ir.Value] | None:
    """The Conv that an Add ends, and the Add's other input."""
    sources = edit.activations(node) if edit.kind(node) == "Add" else []
    layers = [layer_behind(value) for value in sources if edit.only_reader(value) is node]
    convs = [layer for layer in layers if layer and layer.is_conv]
    if len(sources) != 2 or not convs:
        return None
    # Of two Convs, the one on the skip path shares its input with the other branch.
    main = min(convs, key=lambda layer: len(layer.input.uses()))
    return main, edit.other_operand(node, main.output)
