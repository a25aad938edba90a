"""ONNX Runtime's CPU provider, on x86 and Arm.

A node between layers is integer only if it has a kernel, its input is already quantized, and its
output leads to an integer layer. So no tensor is quantized just for the sake of an Add or a pool.
"""

from dataclasses import dataclass, replace

import onnx_ir as ir

from ptqflow.backends.backend import ActivationParams, Backend, Quantizers, Runtime, Size
from ptqflow.backends.operators import Operators, PatternRule, names
from ptqflow.backends.ort import fusions, kernels, loading
from ptqflow.backends.target import Capabilities, Target
from ptqflow.backends.times import AVX2_TIMES, CPU_TIMES
from ptqflow.core.goal import COARSE_DB, FAITHFUL_DB, Goal
from ptqflow.core.plan import STATIC, Assignment, Decision, Plan
from ptqflow.core.quant_params import exact_step
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.runtime import host

# The integer kernels of these layers write floats.
FLOAT_OUTPUT = ("Gemm", "MatMul")
INEXACT = "its constant cannot be quantized exactly"


def _kernel_obstacle(node: ir.Node) -> str | None:
    kind = edit.kind(node)
    # The constant may be a -10000 attention mask, whose range would round the other term to zero.
    if kind == "Add" and any(array.size != 1 for array in edit.constants(node)):
        return INEXACT
    if kind == "Mul" and None in map(exact_step, edit.constants(node)):
        return INEXACT
    if kind == "Concat" and edit.constants(node):
        return "joins a constant"
    if kind == "AveragePool" and (fusions.is_dilated(node) or edit.attribute(node, "ceil_mode")):
        return "the integer kernel gets dilations and ceil_mode wrong"
    if kind == "HardSigmoid" and roles.hard_sigmoid_terms(node)[0] <= 0:
        return "its slope is not positive"
    return None


OPERATORS = Operators(
    layers=names("Conv Gemm MatMul"),
    kernels=names("Add AveragePool Concat GlobalAveragePool HardSigmoid LeakyRelu Mul Sigmoid"),
    kernel_obstacle=_kernel_obstacle,
    patterns={
        "SiLU": PatternRule.ALIGNED,
        "hard-swish": PatternRule.ALIGNED,
        # A GELU can run partly on integers, and QuickGelu, x * sigmoid(1.702 x), entirely.
        "GELU": PatternRule.BY_OPERATOR,
        "LayerNorm": PatternRule.FLOAT,
        "attention": PatternRule.FLOAT,
    },
)


@dataclass(frozen=True, kw_only=True)
class OnnxRuntimeCpu(Backend):
    architecture: str
    # True if weights have no limit. Evaluating such a model on an x86 CPU without VNNI then needs
    # "exact" arithmetic, because that CPU's usual kernels would saturate.
    full_range: bool = True

    def propagate(self, graph: ir.Graph, decided: Assignment, size: Size) -> Assignment:
        needed = _leading_to_integer_nodes(graph, decided)
        assignment: Assignment = {}
        quantized: set[ir.Value] = set()
        for node in graph:
            decision = decided.get(edit.name(node)) or _follow(node, quantized, needed, size)
            assignment[edit.name(node)] = decision
            if decision.precision == "integer" and node.op_type not in FLOAT_OUTPUT:
                quantized.update(node.outputs)
        return assignment

    def quantizers(self, graph: ir.Graph) -> dict[ir.Node, Quantizers]:
        by_node = super().quantizers(graph)
        for node, quantizers in by_node.items():
            if node.op_type in FLOAT_OUTPUT:
                quantizers.outputs = []
            elif edit.kind(node) == "HardSigmoid":
                quantizers.fixed_qparams = kernels.hard_sigmoid_qparams
                quantizers.rewrite = kernels.rewrite_hard_sigmoid
        return by_node

    def prepare(self, editor: edit.Editor, plan: Plan, activations: ActivationParams) -> None:
        for node in list(editor.graph):
            if (precision := plan.precision(node)) in STATIC:
                kernels.prepare_node(editor, node, activations[precision], plan)

    def legalize(self, editor: edit.Editor, plan: Plan) -> None:
        fusions.guard_dilated_pools(editor)
        if "separate pools" in plan.rewrites:
            fusions.guard_float_pools(editor, plan)
        loading.guard_int8_before_floats(editor, plan)
        fusions.guard_float_layers(editor, plan)

    def legalize_weight(
        self, editor: edit.Editor, layer: Layer, weight: ir.Value, plan: Plan
    ) -> ir.Value:
        return fusions.guard_float_matmul(editor, layer, weight, plan)

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        if plan.merges_gate_factors:
            kernels.dequantize_per_channel(model)
        if "fuse biases" in plan.rewrites:
            kernels.fuse_biases(model, layers, plan)
        fusions.guard_integer_matmuls(model, layers, plan)
        loading.guard_int8_matmuls(model)
        if self.architecture == "x86":
            loading.split_int8_forks(model)

    def runtime(self) -> Runtime:
        if self.full_range and host.saturates():
            return Runtime("exact")
        times = AVX2_TIMES if host.saturates() else None
        return Runtime("native", self.architecture == host.architecture(), times)


def _leading_to_integer_nodes(graph: ir.Graph, decided: Assignment) -> set[ir.Value]:
    """Find the tensors that feed an integer node, directly or through nodes not yet decided."""
    tensors: set[ir.Value] = set()
    for node in reversed(graph):
        if decision := decided.get(edit.name(node)):
            wants_integers = decision.precision == "integer"
        else:
            wants_integers = not tensors.isdisjoint(node.outputs)
        if wants_integers:
            tensors.update(roles.data_inputs(node))
    return tensors


def _follow(node: ir.Node, quantized: set[ir.Value], needed: set[ir.Value], size: Size) -> Decision:
    """Choose integer or float for a node without weights. `needed` tensors feed integer nodes."""
    sources = roles.data_inputs(node)
    if roles.clamp_bounds(node):
        producer = sources[0].producer()
        can_clamp = Layer.of(producer) or edit.kind(producer) in ("Add", "Mul")
        if can_clamp and sources[0] in quantized and edit.only_consumer(sources[0]):
            return Decision("integer", "the quantizer of the node before it does the clamping")
        return Decision("float", "no integer node before it can do the clamping")
    if needed.isdisjoint(node.outputs):
        return Decision("float", "no integer layer reads its result")
    # At least half of the input elements must be quantized already.
    ready = [value for value in sources if value in quantized]
    if not ready or 2 * sum(map(size, ready)) < sum(map(size, sources)):
        return Decision("float", "its input is float")
    return Decision("integer", "lies between integer layers")


ARM64 = Target(
    name="arm64",
    operators=OPERATORS,
    capabilities=Capabilities(
        modes=("auto", "static", "dynamic", "weights", "float"),
        formats=("qdq", "qoperator"),
        activation_dtypes=("uint8", "int8", "uint16", "int16"),
        weight_dtypes=("int8", "uint8", "int4"),
        merges_gate_factors=True,
        unpacks_weights=True,
        stores_constants=True,
        has_block_kernel=True,
        rewrites_floats=True,
    ),
    times=CPU_TIMES,
    default_goal=Goal(fragile_db=COARSE_DB, tiny_fragile_db=FAITHFUL_DB),
    backend=OnnxRuntimeCpu(architecture="arm64"),
)
X86_VNNI = replace(ARM64, name="x86-vnni", backend=OnnxRuntimeCpu(architecture="x86"))
X86 = replace(
    ARM64,
    name="x86",
    capabilities=replace(ARM64.capabilities, reduced_range=True, pairs_weights=True),
    other_times=(AVX2_TIMES,),
    backend=OnnxRuntimeCpu(architecture="x86", full_range=False),
)
