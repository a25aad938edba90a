"""The browser: onnxruntime-web, usually through transformers.js.

Integer models are planned for WebAssembly, and 4-bit and float16 ones are meant for WebGPU. Both
are ONNX Runtime with fewer types. In Node, transformers.js runs the same files on the native CPU
provider, so the weights are limited as for `x86`, which is right on every CPU.
"""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from ptqflow.backends.backend import Runtime
from ptqflow.backends.operators import names
from ptqflow.backends.targets.cpu import OPERATORS, X86, OnnxRuntimeCpu
from ptqflow.backends.times import WASM_TIMES
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.utils.errors import InputError, listing

# The last opset of onnxruntime-web 1.31, which transformers.js 4.3 pins.
MAX_OPSET = 26
# The last IR version of the one that transformers.js 3 pins. Later ones add no type that is used.
MAX_IR_VERSION = 10
# To be a smaller download, the build that transformers.js loads has only these types. It also
# leaves out the domain ai.onnx.ml, and the operators below.
DTYPES = names("BOOL FLOAT FLOAT16 INT8 UINT8 INT32 UINT32 INT64 UINT64")
UNSUPPORTED = names(
    "BeamSearch GreedySearch Sampling WhisperBeamSearch "
    "Optional OptionalGetElement OptionalHasElement"
)


class Browser(OnnxRuntimeCpu):
    def check_model(self, model: ir.Model, samples: Samples | None) -> None:
        if lacking := list(_lacking(model.graph)):
            raise InputError(
                f"The browser's ONNX Runtime cannot run {listing(lacking, 3)}.\n"
                "Export the model with other operators or types there, or choose another target."
            )

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        super().finish(model, layers, plan)
        model.ir_version = min(model.ir_version, MAX_IR_VERSION)

    def runtime(self) -> Runtime:
        return Runtime("native")


def _lacking(graph: ir.Graph) -> Iterator[str]:
    for node in graph.all_nodes():
        dtypes = {v.dtype.name for v in (*node.inputs, *node.outputs) if v and v.dtype}
        if node.op_type == "Cast":
            dtypes.add(ir.DataType(edit.attribute(node, "to")).name)
        if node.op_type in UNSUPPORTED or node.domain == "ai.onnx.ml":
            yield f"{node.name} ({node.op_type})"
        elif missing := dtypes - DTYPES:
            yield f"{node.name} ({node.op_type} on {min(missing).lower()})"


WEB = replace(
    X86,
    name="web",
    operators=replace(OPERATORS, unsupported=UNSUPPORTED),
    capabilities=replace(
        X86.capabilities,
        formats=("qdq",),
        max_opset=MAX_OPSET,
        activation_dtypes=("uint8",),
        float_dtypes=("float32", "float16"),
        web_layout=True,
        has_gpu=True,
    ),
    times=WASM_TIMES,
    other_times=(),
    backend=Browser(architecture="x86", full_range=False),
)
