"""Intel's OpenVINO, on a CPU."""

from dataclasses import replace

import onnx_ir as ir

from ptqflow.backends.target import Alternative, Thrift
from ptqflow.backends.targets.inputs import OPERATORS, PATTERNS, RoundsInputs
from ptqflow.backends.targets.times import OPENVINO_TIMES
from ptqflow.core.plan import Plan
from ptqflow.core.quant_params import Scheme
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.graph.qdq import round_trip
from ptqflow.runtime.toolchain import Toolchain

# It refuses ONNX's own test models of these.
LACKING = (
    "Bernoulli Det MelWeightMatrix OptionalGetElement OptionalHasElement TfIdfVectorizer"
).split()


class OpenVino(RoundsInputs):
    def required_scheme(self, node: ir.Node, value: ir.Value) -> Scheme | None:
        """Its fused attention kernel takes no zero points."""
        if edit.kind(node) != "MatMul" or Layer.of(node):
            return None
        return Scheme("uint8" if edit.kind(value.producer()) == "Softmax" else "int8", True)

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        editor = edit.Editor(model)
        for node in [node for node in model.graph if edit.kind(node) == "MaxPool"]:
            _round_ahead(editor, node)
        super().finish(model, layers, plan)


def _round_ahead(editor: edit.Editor, pool: ir.Node) -> None:
    """There the grid joins the kernel upstream, and the pool works on codes. None changes."""
    quantizer, source = edit.only_consumer(pool.outputs[0]), edit.operand(pool)
    if quantizer is None or quantizer.op_type != "QuantizeLinear" or not roles.moves_values(pool):
        return
    pool.replace_input_with(0, round_trip(editor, pool, source, quantizer.inputs[1:]))


OPENVINO_VNNI = OpenVino(
    name="openvino-vnni",
    thrift=Thrift(mixes_freely=True),
    times=OPENVINO_TIMES,
    layers=frozenset(WEIGHTED),
    operators=OPERATORS,
    patterns=PATTERNS,
    activation_dtypes=("uint8", "int8"),
    float_dtypes=("float32",),
    modes=("auto", "static"),
    integer_bias=False,
    stores_constants=True,
    lacks=frozenset(LACKING),
    toolchain=Toolchain("OpenVINO", "openvino", "pip install openvino", "intel.py", "runtime"),
)
OPENVINO = replace(
    OPENVINO_VNNI,
    name="openvino",
    reduced_range=True,
    alternative=Alternative(
        "openvino-vnni",
        "Uses all 8 bits of the weights. Only if every CPU that you ship to has VNNI.",
    ),
)
