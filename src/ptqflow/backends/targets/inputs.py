"""What the targets share whose compilers fuse all that follows a layer, up to the next grid.

Only what layers and products read is rounded, and the skip input of a residual Add: a Conv fuses
with the Add downstream only if that input comes as codes too.
"""

import onnx_ir as ir

from ptqflow.backends.target import PatternRule, Size, always
from ptqflow.backends.targets.simulated import Simulated
from ptqflow.core.plan import Assignment, Decision
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer, layer_upstream

OPERATORS = {"Add": always, "MatMul": always}
PATTERNS = {
    "SiLU": PatternRule.FLOAT,
    "hard-swish": PatternRule.FLOAT,
    "GELU": PatternRule.FLOAT,
    "LayerNorm": PatternRule.FLOAT,
    "attention": PatternRule.BY_OPERATOR,
}


class RoundsInputs(Simulated):
    def integer_operators(self) -> set[str]:
        return {*self.layers, *self.operators}

    def gives_codes(self, node: ir.Node) -> bool:
        return False

    def coded_inputs(self, node: ir.Node) -> list[ir.Value]:
        residual = _residual(node)
        return [residual[1]] if residual else roles.data_inputs(node)

    def fusing_layer(self, node: ir.Node) -> Layer | None:
        residual = _residual(node)
        return residual[0] if residual else None

    def propagate(self, graph: ir.Graph, decided: Assignment, size: Size) -> Assignment:
        assignment = {}
        for node in graph:
            decision = Decision("float", "the runtime moves the grids around it")
            if (residual := _residual(node)) and decided[residual[0].name].precision == "integer":
                decision = Decision("integer", f"the residual of {residual[0].name}")
            elif edit.kind(node) == "MatMul":
                decision = Decision("integer", "has an integer kernel")
            assignment[edit.name(node)] = decided.get(edit.name(node), decision)
        return assignment


def _residual(node: ir.Node) -> tuple[Layer, ir.Value] | None:
    """The Conv that an Add ends, and the Add's other input."""
    sources = edit.activations(node) if edit.kind(node) == "Add" else []
    layers = [layer_upstream(value) for value in sources if edit.only_consumer(value) is node]
    convs = [layer for layer in layers if layer and layer.is_conv]
    if len(sources) != 2 or not convs:
        return None
    # Of two Convs, the one on the skip path shares its input with the other branch.
    main = min(convs, key=lambda layer: len(layer.input.uses()))
    return main, edit.other_operand(node, main.output)
