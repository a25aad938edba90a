"""The back end for NPUs and DSPs, which run the whole graph on integers.

Every tensor that a supported operator reads or writes is quantized, and so are its constants.
The exception is a tensor inside a pattern, such as GELU, that runs as one kernel or in float.
"""

import onnx_ir as ir

from ptqflow.backends.backend import ActivationParams, Backend, Quantizers, Size
from ptqflow.core.plan import STATIC, Assignment, Decision, Plan
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer, layer_upstream
from ptqflow.graph.qdq import quantize_constants

# The targets qnn and rknn aim at this predicted SQNR. It is above the usual 15 dB floor because
# their kernels lost up to 3 dB more than the simulation, on YOLOX-nano in the vendors' emulators.
AIM_DB = 20.0


class FullInteger(Backend):
    def propagate(self, graph: ir.Graph, decided: Assignment, size: Size) -> Assignment:
        integer = Decision("integer", "the target computes on integers throughout")
        return {name: decided.get(name, integer) for name in map(edit.name, graph)}

    def quantizers(self, graph: ir.Graph) -> dict[ir.Node, Quantizers]:
        by_node = super().quantizers(graph)
        for node, quantizers in by_node.items():
            # Compilers expect no quantizer between a layer, its bias Add and its Relu or Clip.
            can_clamp = Layer.of(node) is not None or edit.kind(node) == "Add"
            is_clamped = can_clamp and roles.clamp_bounds(edit.only_consumer(node.outputs[0]))
            quantizers.output_is_fused = has_separate_bias(node) or bool(is_clamped)
            # Skip an Add that is a MatMul's bias, since biases are quantized to int32 elsewhere.
            if not layer_upstream(node.outputs[0]):
                quantizers.constants = roles.data_constants(node)
        return by_node

    def prepare(self, editor: edit.Editor, plan: Plan, activations: ActivationParams) -> None:
        for node in list(editor.graph):
            if (precision := plan.precision(node)) in STATIC:
                quantize_constants(editor, node, plan.tensor_qparams_of(precision))


def has_separate_bias(node: ir.Node) -> bool:
    layer = Layer.of(node)
    return layer is not None and layer.bias_add is not None
