"""Chips that compute on integers throughout, with one symmetric scale for each tensor.

Every tensor that a supported operator reads or writes is on a grid, constants included,
but for those inside a pattern that stays float.
"""

import onnx_ir as ir

from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.graph.qdq import quantize_constants
from ptqflow.numerics.grid import Grid
from ptqflow.planning.plan import Decision, Placement, Plan
from ptqflow.planning.target import PatternRule, Size, always
from ptqflow.targets.simulated import Simulated
from ptqflow.targets.times import NPU_TIMES

OPERATORS = (
    "Add AveragePool Concat GlobalAveragePool GlobalMaxPool HardSigmoid LeakyRelu Mul Pad "
    "ReduceMean Resize Sigmoid Softmax Sub Tanh".split()
)
# A pattern that the chip cannot finish leaves it anyway, so rounding inside it would gain nothing.
PATTERNS = {
    "SiLU": PatternRule.BY_OPERATOR,
    "hard-swish": PatternRule.BY_OPERATOR,
    "GELU": PatternRule.ALL_OR_NONE,
    "LayerNorm": PatternRule.FLOAT,
    "attention": PatternRule.FLOAT,
}


class Npu(Simulated):
    def gives_codes(self, node: ir.Node) -> bool:
        return True

    def fuses(self, value: ir.Value) -> bool:
        """Compilers for chips expect a layer, its bias and its clamp with no rounding between."""
        producer = value.producer()
        if (layer := Layer.of(producer)) and layer.output is not value:
            return True
        fusing = layer or edit.kind(producer) == "Add"
        return bool(fusing and roles.clamp_bounds(edit.only_consumer(value)))

    def propagate(self, graph: ir.Graph, decided: Placement, size: Size) -> Placement:
        everywhere = Decision("integer", "the target computes on integers throughout")
        return {name: decided.get(name, everywhere) for name in map(edit.name, graph)}

    def adapt_node(
        self, editor: edit.Editor, node: ir.Node, grids: dict[ir.Value, Grid], plan: Plan
    ) -> None:
        quantize_constants(editor, node, plan.grids)


NPU = Npu(
    name="npu",
    times=NPU_TIMES,
    runs_float_nodes=False,
    layers=frozenset(WEIGHTED),
    operators=dict.fromkeys(OPERATORS, always),
    patterns=PATTERNS,
    activation_dtypes=("int8", "int16"),
    float_dtypes=("float32", "float16"),
    always_symmetric=True,
    per_channel=False,
    power_of_two=True,
    rounds_constants=True,
)
