"""What the targets share whose models ONNX Runtime only stands in for."""

import onnx_ir as ir

from ptqflow.backends.ort import loading
from ptqflow.backends.target import Target
from ptqflow.core.plan import Plan
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.runtime.session import Arithmetic


class Simulated(Target):
    """Its models are plain Q/DQ, changed only as far as ONNX Runtime needs to load them."""

    def finish_activations(self, editor: edit.Editor, plan: Plan) -> None:
        loading.fence_dilated_pools(editor)
        loading.fence_float8_from_clamps(editor)

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        self.adapt_to_opset(model, plan)

    def adapt_to_opset(self, model: ir.Model, plan: Plan) -> None:
        if self.max_opset >= loading.OUTPUT_DTYPE_OPSET:
            loading.omit_int8_zero_points(model, plan)
            # For the tensors that still have a zero point.
            loading.fence_int8_from_floats(edit.Editor(model), plan)
            loading.fence_int8_products(model)

    def arithmetic(self) -> Arithmetic:
        return "simulated"
