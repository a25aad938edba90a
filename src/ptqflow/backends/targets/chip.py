"""What the targets share that compute on integers throughout.

Every tensor that a supported operator reads or writes is on a grid, constants included,
but for those inside a pattern that is fused or stays float.
"""

import onnx_ir as ir

from ptqflow.backends.target import Size
from ptqflow.backends.targets.simulated import Simulated
from ptqflow.core.plan import Assignment, Decision, Plan
from ptqflow.core.quant_params import QuantParams
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.graph.qdq import quantize_constants

# For a chip that runs 16 bits itself. Its kernels lose up to 3 dB against the graph, so a model
# needs room over the floor. Measured on YOLOX-nano, in both vendors' emulators.
AIM_DB = 20.0


class Chip(Simulated):
    def gives_codes(self, node: ir.Node) -> bool:
        return True

    def fuses(self, value: ir.Value) -> bool:
        """Compilers for chips expect a layer, its bias and its clamp with no rounding between."""
        producer = value.producer()
        if (layer := Layer.of(producer)) and layer.output is not value:
            return True
        fusing = layer or edit.kind(producer) == "Add"
        return bool(fusing and roles.clamp_bounds(edit.only_consumer(value)))

    def propagate(self, graph: ir.Graph, decided: Assignment, size: Size) -> Assignment:
        everywhere = Decision("integer", "the target computes on integers throughout")
        return {name: decided.get(name, everywhere) for name in map(edit.name, graph)}

    def adapt_node(
        self,
        editor: edit.Editor,
        node: ir.Node,
        tensor_qparams: dict[ir.Value, QuantParams],
        plan: Plan,
    ) -> None:
        quantize_constants(editor, node, plan.tensor_qparams_of(plan.precision(node)))
