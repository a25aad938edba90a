"""LiteRT on phones and microcontrollers: a .tflite file that is int8 from input to output.

The Q/DQ model simulates the file, and `backends/litert/` translates the one into the other.
"""

import importlib.util
from functools import partial

import numpy as np
import onnx_ir as ir

from ptqflow.backends.backend import ActivationParams, Quantizers, Size
from ptqflow.backends.full_integer import AIM_DB, FullInteger
from ptqflow.backends.litert import host, kernels
from ptqflow.backends.litert.package import COMPANIONS, HOST_KEY, TflitePackage, cut
from ptqflow.backends.litert.source import INT8, PIXELS, fixed_nodes, pixel_nodes
from ptqflow.backends.litert.write import RESHAPING, WRITERS, translate
from ptqflow.backends.operators import Operators, PatternRule, names
from ptqflow.backends.package import Package
from ptqflow.backends.target import Capabilities, Target
from ptqflow.backends.times import NPU_TIMES
from ptqflow.calibration.result import Statistics
from ptqflow.core.goal import Goal
from ptqflow.core.plan import Assignment, Decision, Plan
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.patterns.match import Match
from ptqflow.graph.qdq import dequantized_constant
from ptqflow.runtime.toolchain import Toolchain
from ptqflow.utils.errors import InputError, listing

# Besides the operators that only move values, these write on the grid of their input.
KEEPING_GRID = names(
    "AveragePool GlobalMaxPool Identity Pad ReduceMax ReduceMin Resize SpaceToDepth"
)


def _gelu(match: Match) -> PatternRule:
    return PatternRule.FUSED if kernels.is_one_operator(match) else PatternRule.BY_OPERATOR


def _gives_indices(node: ir.Node) -> bool:
    """Recognize an ArgMax, and the nodes that reshape its result."""
    while node.op_type != "ArgMax" and node.inputs and (x := node.inputs[0]) and x.producer():
        if node.op_type not in RESHAPING:
            return False
        node = edit.producer(x)
    return node.op_type == "ArgMax"


OPERATORS = Operators(
    kernels=frozenset(WRITERS) - {"Cast", "Conv", "ConvTranspose", "Gemm"},
    patterns={"GELU": _gelu, "SiLU": PatternRule.ALIGNED},
    is_integer_lookup=_gives_indices,
)


class Litert(FullInteger):
    suffix, companions, interpreter = ".tflite", COMPANIONS, "ai-edge-litert"

    def check_installed(self) -> None:
        if importlib.util.find_spec("ai_edge_litert") is None:
            raise InputError(
                "Target litert needs the package ai-edge-litert, which is not installed.\n"
                "Run: pip install 'ptqflow[litert]'"
            )

    def check_model(self, model: ir.Model, samples: Samples | None) -> None:
        first = samples and samples.select([0])
        translate(cut(model, first)[0], first)

    def left_out(self, graph: ir.Graph, statistics: Statistics) -> dict[ir.Node, str]:
        return host.host_nodes(graph, statistics)

    def propagate(self, graph: ir.Graph, decided: Assignment, size: Size) -> Assignment:
        folded = Decision("float", "it computes from shapes, so the file holds its result")
        fixed = dict.fromkeys(map(edit.name, fixed_nodes(graph)), folded)
        return super().propagate(graph, decided | fixed, size)

    def quantizers(self, graph: ir.Graph) -> dict[ir.Node, Quantizers]:
        by_node = super().quantizers(graph)
        for node, quantizers in by_node.items():
            kind = edit.kind(node)
            quantizers.fixed_qparams = partial(_fixed_qparams, kind)
            has_fill = kind == "Pad" and edit.scalar(edit.optional(node, 2))
            quantizers.keeps_qparams |= kind in KEEPING_GRID and not has_fill
            if kernels.affine_terms(node):
                quantizers.constants = []
                quantizers.output_is_fused = kernels.feeds_gate(node)
            elif kind in ("PRelu", "Sum"):
                quantizers.inputs = edit.activations(node)
                quantizers.constants = [v for v in node.inputs if v and v.const_value]
            elif _gives_indices(node):
                quantizers.inputs, quantizers.outputs = quantizers.inputs * (kind == "ArgMax"), []
        for match in find_patterns(graph):
            if match.gate and kernels.is_one_operator(match):
                by_node[match.gate].output_is_fused = True
        return by_node

    def adjust_activations(self, graph: ir.Graph, qparams: dict[ir.Value, QuantParams]) -> None:
        for node in pixel_nodes(graph):
            if grid := qparams.get(node.outputs[0]):
                qparams |= {value: PIXELS for value, other in qparams.items() if other is grid}
        kernels.limit_multipliers(graph, qparams)

    def prepare(self, editor: edit.Editor, plan: Plan, activations: ActivationParams) -> None:
        in_patterns = {
            n for m in find_patterns(editor.graph) if kernels.is_one_operator(m) for n in m.nodes
        }
        for node, quantizers in self.quantizers(editor.graph).items():
            if plan.precision(node) != "integer" or node in in_patterns:
                continue
            for index, value in enumerate(node.inputs):
                if value in quantizers.constants:
                    name, qparams = f"{node.name}_constant", plan.tensor_qparams[edit.name(value)]
                    array = np.asarray(edit.constant(value))
                    editor.set_input(
                        node, index, dequantized_constant(editor, node, name, array, qparams)
                    )

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        absent = set(map(edit.name, fixed_nodes(model.graph) | pixel_nodes(model.graph)))
        for node in model.graph:
            decision = plan.assignment.get(edit.name(node))
            if decision and host.ON_HOST in decision.reason:
                node.metadata_props[HOST_KEY] = decision.reason.partition(host.ON_HOST)[2]
                absent.add(edit.name(node))
        decisions = ((name, d) for name, d in plan.assignment.items() if name not in absent)
        if floats := [f"{name} ({d.reason})" for name, d in decisions if d.precision != "integer"]:
            raise InputError(
                f"Target litert cannot leave nodes in float: {listing(floats, 3)}.\n"
                "Calibrate on samples that give them finite values, or choose another target."
            )

    def package(self, model: ir.Model, samples: Samples | None, threads: int = 1) -> Package:
        return TflitePackage(model, samples, threads)


def _fixed_qparams(kind: str, scheme: Scheme) -> QuantParams | None:
    if kind not in kernels.FIXED_GRIDS:
        return None
    scale, zero_point = kernels.FIXED_GRIDS[kind]
    return QuantParams(INT8, np.array(scale, np.float32), np.array(zero_point, np.int8))


VELA = Toolchain(
    title="Vela",
    package="ethos-u-vela",
    install="pip install ethos-u-vela",
    script="ethos.py",
    kind="build",
)

LITERT = Target(
    name="litert",
    operators=OPERATORS,
    capabilities=Capabilities(
        modes=("auto", "static"),
        float_dtypes=("float32",),
        symmetric_weights=True,
        runs_float_nodes=False,
        integers_only=True,
        has_exact_factors=True,
    ),
    times=NPU_TIMES,
    # No layer can fall back to more bits. So a fragile model gets the rescales that it needs, even
    # if their added operators take a third more time.
    default_goal=Goal(min_predicted_db=AIM_DB, max_extra_time_if_fragile=0.35),
    backend=Litert(toolchain=VELA),
)
