"""ONNX Runtime's CPU provider, on x86 and Arm.

A node between layers is integer only if it has a kernel, its input is already on a grid, and its
result is on its way to an integer layer. So nothing is rounded for its own sake.
"""

from dataclasses import dataclass, replace

import onnx_ir as ir

from ptqflow.backends.ort import floats, forks, kernels, loading, products
from ptqflow.backends.target import (
    Alternative,
    OperatorRule,
    PatternRule,
    Size,
    Target,
    Thrift,
    always,
)
from ptqflow.backends.targets.times import CPU_TIMES
from ptqflow.core.plan import Assignment, Decision, Plan
from ptqflow.core.quant_params import QuantParams, Scheme, exact_step
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.runtime import host
from ptqflow.runtime.session import Arithmetic

INEXACT = "one grid would not hold its constant exactly"


def _add(node: ir.Node) -> str | None:
    """An added vector may be a mask, whose size would erase the other term."""
    return INEXACT if any(array.size != 1 for array in edit.constants(node)) else None


def _mul(node: ir.Node) -> str | None:
    return INEXACT if None in map(exact_step, edit.constants(node)) else None


def _concat(node: ir.Node) -> str | None:
    return "joins a constant" if edit.constants(node) else None


def _average_pool(node: ir.Node) -> str | None:
    dilated = any(step != 1 for step in edit.attribute(node, "dilations", ()))
    differs = dilated or edit.attribute(node, "ceil_mode")
    return "the integer kernel pools other windows" if differs else None


def _hard_sigmoid(node: ir.Node) -> str | None:
    return "its slope is not positive" if roles.hard_sigmoid_terms(node)[0] <= 0 else None


OPERATORS: dict[str, OperatorRule] = {
    "Add": _add,
    "AveragePool": _average_pool,
    "Concat": _concat,
    "GlobalAveragePool": always,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": always,
    "Mul": _mul,
    "Sigmoid": always,
}
PATTERNS = {
    "SiLU": PatternRule.ALIGNED,
    "hard-swish": PatternRule.ALIGNED,
    # Between integer Convs its Muls have kernels, and so has all of QuickGelu.
    "GELU": PatternRule.BY_OPERATOR,
    "LayerNorm": PatternRule.FLOAT,
    "attention": PatternRule.FLOAT,
}


@dataclass(frozen=True, kw_only=True)
class Cpu(Target):
    architecture: str

    def gives_codes(self, node: ir.Node) -> bool:
        return node.op_type not in ("Gemm", "MatMul")

    def fixed_qparams(self, node: ir.Node, scheme: Scheme) -> QuantParams | None:
        is_add = edit.kind(node) == "HardSigmoid"
        return Scheme(scheme.dtype, symmetric=False).fit(0, 1) if is_add else None

    def propagate(self, graph: ir.Graph, decided: Assignment, size: Size) -> Assignment:
        wanted: set[ir.Value] = set()
        for node in reversed(graph):
            decision = decided.get(edit.name(node))
            if decision.precision == "integer" if decision else wanted.intersection(node.outputs):
                wanted.update(roles.data_inputs(node))

        assignment: Assignment = {}
        on_grid: set[ir.Value] = set()
        for node in graph:
            decision = decided.get(edit.name(node)) or _follow(node, on_grid, wanted, size)
            assignment[edit.name(node)] = decision
            if decision.precision == "integer" and self.gives_codes(node):
                on_grid.update(node.outputs)
        return assignment

    def adapt_node(
        self,
        editor: edit.Editor,
        node: ir.Node,
        tensor_qparams: dict[ir.Value, QuantParams],
        plan: Plan,
    ) -> None:
        kernels.adapt_node(editor, node, tensor_qparams)

    def adapt_result(self, editor: edit.Editor, node: ir.Node, qparams: QuantParams) -> QuantParams:
        if node.op_type == "HardSigmoid":
            return kernels.hard_sigmoid_as_add(editor, node, qparams.scheme)
        return qparams

    def finish_activations(self, editor: edit.Editor, plan: Plan) -> None:
        loading.fence_dilated_pools(editor)
        loading.fence_int8_from_floats(editor, plan)
        floats.fence_float_layers(editor, plan)

    def finish_weight(
        self, editor: edit.Editor, layer: Layer, weight: ir.Value, plan: Plan
    ) -> ir.Value:
        return floats.fence_weight(editor, layer, weight, plan)

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        products.fence_products(model, layers, plan)
        loading.fence_int8_products(model)
        if self.architecture == "x86":
            forks.split_int8_forks(model)

    def adapt_to_opset(self, model: ir.Model, plan: Plan) -> None:
        loading.fence_int8_from_floats(edit.Editor(model), plan)
        loading.fence_int8_products(model)

    def arithmetic(self) -> Arithmetic:
        return "exact" if not self.reduced_range and host.saturates() else "native"

    def is_this_host(self) -> bool:
        return self.arithmetic() == "native" and self.architecture == host.architecture()


def _follow(node: ir.Node, on_grid: set[ir.Value], wanted: set[ir.Value], size: Size) -> Decision:
    sources = roles.data_inputs(node)
    if roles.clamp_bounds(node):
        producer = sources[0].producer()
        fusing = Layer.of(producer) or edit.kind(producer) in ("Add", "Mul")
        if fusing and sources[0] in on_grid and edit.only_consumer(sources[0]):
            return Decision("integer", "the grid of the node before it does the clamping")
        return Decision("float", "no integer node before it can do the clamping")
    if not wanted.intersection(node.outputs):
        return Decision("float", "no integer layer reads its result")
    ready = [value for value in sources if value in on_grid]
    if not ready or 2 * sum(map(size, ready)) < sum(map(size, sources)):
        return Decision("float", "its input is float")
    return Decision("integer", "lies between integer layers")


ARM64 = Cpu(
    name="arm64",
    thrift=Thrift(mixes_freely=True),
    times=CPU_TIMES,
    architecture="arm64",
    layers=frozenset({"Conv", "Gemm", "MatMul"}),
    operators=OPERATORS,
    patterns=PATTERNS,
    activation_dtypes=("uint8", "int8", "uint16", "int16"),
    weight_dtypes=("int8", "uint8", "int4"),
    modes=("auto", "static", "dynamic", "weights", "float"),
    formats=("qdq", "qoperator"),
    unpacks_weights=True,
    stores_constants=True,
    has_block_kernel=True,
)
X86_VNNI = replace(ARM64, name="x86-vnni", architecture="x86")
X86 = replace(
    X86_VNNI,
    name="x86",
    reduced_range=True,
    alternative=Alternative(
        "x86-vnni", "Uses all 8 bits of the weights. Only if every CPU that you ship to has VNNI."
    ),
)
