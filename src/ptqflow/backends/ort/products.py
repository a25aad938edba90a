"""Keep ONNX Runtime from merging a static Gemm or MatMul with the float node downstream.

It would then find no integer kernel, and multiply in float. A Sum of one input stands between:

1. the layer and a Relu or Clip;
2. a MatMul and an Add that is not its bias, which would become a Gemm with a float bias.
"""

import onnx_ir as ir

from ptqflow.core.plan import Plan
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer


def fence_products(model: ir.Model, layers: list[Layer], plan: Plan) -> None:
    editor = edit.Editor(model)
    for layer in layers:
        if layer.is_conv or plan.precision(layer.node) != "integer":
            continue
        result, consumer = layer.output, edit.only_consumer(layer.output)
        if consumer is not None and _would_merge(layer, consumer):
            fence = editor.append_to(result, "Sum", [], f"{result.name}_apart")
            editor.substitute(result, fence, except_in=[edit.producer(fence)])


def _would_merge(layer: Layer, consumer: ir.Node) -> bool:
    if roles.clamp_bounds(consumer):
        return True
    shape = layer.output.shape
    could_be_gemm = layer.bias_port is None and (shape is None or len(shape) == 2)
    return could_be_gemm and edit.kind(consumer) == "Add"
