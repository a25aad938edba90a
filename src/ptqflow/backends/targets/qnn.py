"""Qualcomm's Hexagon Tensor Processor (HTP), through ONNX Runtime's QNN provider.

A kernel reads and writes either 8 or 16 bits. Two Q/DQ pairs in a row convert between the widths.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ptqflow.backends.backend import ActivationParams, Quantizers
from ptqflow.backends.full_integer import AIM_DB, FullInteger, has_separate_bias
from ptqflow.backends.htp import nodes
from ptqflow.backends.htp.multipliers import unbiased_scales
from ptqflow.backends.htp.patterns import write_gelu, write_layer_norm
from ptqflow.backends.operators import Operators, PatternRule, fused_patterns, names
from ptqflow.backends.target import Capabilities, Target
from ptqflow.backends.times import HTP_TIMES
from ptqflow.core.goal import Goal
from ptqflow.core.plan import STATIC, Plan
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.patterns.activations import is_exact_gelu
from ptqflow.graph.patterns.layer_norm import terms_of
from ptqflow.graph.patterns.match import Match
from ptqflow.graph.qdq import dequantized_constant, quantize_constants
from ptqflow.runtime.toolchain import Toolchain

# The provider forces this scale and zero point on these operators' 16-bit outputs.
FIXED_16_BIT = {"Sigmoid": (2.0**-16, 0), "Tanh": (2.0**-15, 2**15)}


def _kernel_obstacle(node: ir.Node) -> str | None:
    if edit.kind(node) == "Div" and not edit.operand(node, 1).const_value:
        return "a quantized divisor may be zero"
    if edit.kind(node) == "Pad" and edit.scalar(edit.optional(node, 2)):
        return "its fill value may be out of range"
    return None


def _gelu(match: Match) -> PatternRule:
    return PatternRule.FUSED if is_exact_gelu(match) else PatternRule.ALL_OR_NONE


def _layer_norm(match: Match) -> PatternRule:
    return PatternRule.FLOAT if terms_of(match) is None else PatternRule.FUSED


def _is_embedding(node: ir.Node) -> bool:
    """HTP v68 has no float Gather, so embedding tables are quantized like activations."""
    table = edit.constant(edit.operand(node)) if edit.kind(node) == "Gather" else None
    if table is None or table.dtype != np.float32 or not table.size:
        return False
    return bool(np.isfinite(table).all())


OPERATORS = Operators(
    kernels=names(
        "Abs Add AveragePool Concat Div Elu GlobalAveragePool GlobalMaxPool HardSigmoid LeakyRelu "
        "LogSoftmax MatMul Max Min Mul Neg Pad ReduceMean ReduceSum Resize Sigmoid Softmax Sub "
        "Tanh Where"
    ),
    kernel_obstacle=_kernel_obstacle,
    patterns={"hard-swish": PatternRule.ALIGNED, "GELU": _gelu, "LayerNorm": _layer_norm},
    is_integer_lookup=_is_embedding,
    # The HTP refuses ONNX's own test models for these operators.
    unsupported=names(
        "Acos Acosh AffineGrid Asinh Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor "
        "Celu Col2Im Compress Cosh DFT DeformConv Det Erf GlobalLpPool Hardmax If Loop MaxUnpool "
        "RNN ReduceL1 ReduceLogSum ReduceProd ReverseSequence STFT Scan Shrink Sinh Softsign "
        "SplitToSequence Trilu Unique"
    ),
)


class Qnn(FullInteger):
    def quantizers(self, graph: ir.Graph) -> dict[ir.Node, Quantizers]:
        by_node = super().quantizers(graph)
        for node, quantizers in by_node.items():
            quantizers.inputs = [x for x in quantizers.inputs if x.const_value is None]
            quantizers.fixed_qparams = partial(_fixed_qparams, node)
            # Fuse only a bias Add. The provider needs a quantizer before a layer's Relu or Clip.
            quantizers.output_is_fused = has_separate_bias(node)
            if not quantizers.inputs:
                quantizers.keeps_qparams = False
            # The provider rounds the second operand of a 16-bit MatMul to 8 bits, so plan for that.
            if edit.kind(node) == "MatMul" and len(edit.activations(node)) == 2:
                quantizers.inputs_8bit = (1,)
        # The HTP computes x * sigmoid(x) from one lookup table, so the Sigmoid is never rounded.
        for match in find_patterns(graph):
            if match.name == "SiLU" and match.gate:
                by_node[match.gate].output_is_skipped = True
        return by_node

    def adjust_weights(self, weight: QuantParams, x: QuantParams, y: QuantParams) -> QuantParams:
        return replace(weight, scale=unbiased_scales(weight.scale, x, y))

    def prepare(self, editor: edit.Editor, plan: Plan, activations: ActivationParams) -> None:
        for match in fused_patterns(editor.graph, OPERATORS):
            if match.name == "LayerNorm" and plan.precision(match.nodes[-1]) in STATIC:
                write_layer_norm(editor, match)
        for node in list(editor.graph):
            if (precision := plan.precision(node)) in STATIC:
                quantize_constants(editor, node, plan.tensor_qparams_of(precision))
                if _is_embedding(node):
                    name, qparams = f"{node.name}.table", activations[precision][node.outputs[0]]
                    table = dequantized_constant(editor, node, name, _table(node), qparams)
                    editor.set_input(node, 0, table)

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        editor = edit.Editor(model)
        # The HTP cannot run Erf at all, so even a float GELU must become the Gelu operator.
        for match in fused_patterns(model.graph, OPERATORS):
            if match.name == "GELU":
                write_gelu(editor, match, plan.precision(match.nodes[-1]) in STATIC)
        for node in model.graph:
            if plan.precision(node) in STATIC and roles.clamp_bounds(node):
                nodes.write_clamp(editor, node)
            elif edit.kind(node) == "Pad" and plan.precision(node) not in STATIC:
                nodes.keep_pad_float(editor, node)
            elif edit.kind(node) == "IsNaN":
                nodes.drop_nan_guard(editor, node)
            elif edit.kind(node) == "GatherND":
                nodes.flatten_gather_nd(editor, node)


def _fixed_qparams(node: ir.Node, scheme: Scheme) -> QuantParams | None:
    if _is_embedding(node):
        # The gathered rows keep the scale and zero point of the whole table.
        table = _table(node)
        return scheme.fit(table.min(), table.max())
    if scheme.bits == 8 or node.op_type not in FIXED_16_BIT:
        return None
    scale, zero_point = FIXED_16_BIT[node.op_type]
    return QuantParams(scheme, np.array(scale, np.float32), np.array(zero_point, scheme.storage))


def _table(gather: ir.Node) -> np.ndarray:
    return np.asarray(edit.constant(edit.operand(gather)))


TOOLCHAIN = Toolchain(
    title="Qualcomm's HTP emulator",
    package="onnxruntime-qnn",
    install="pip install onnxruntime-qnn",
    script="htp.py",
    kind="emulator",
)

QNN = Target(
    name="qnn",
    operators=OPERATORS,
    capabilities=Capabilities(
        modes=("auto", "static"),
        # Q/DQ takes uint16 from opset 21, and Gelu needs opset 20.
        min_opset=21,
        activation_dtypes=("uint8", "uint16"),
        float_dtypes=("float32",),
        int16_dtype="uint16",
        symmetric_weights=True,
        runs_float_nodes=False,
        quantizes_masks=True,
        compiles_context=True,
    ),
    times=HTP_TIMES,
    # Attention and the residual stream are quantized too, so a transformer needs many slow 16-bit
    # nodes. With 30% more time, ViT-B is predicted to gain 14 dB, and Swin 8 dB.
    default_goal=Goal(
        time_per_db=0.06,
        max_extra_time=0.35,
        min_predicted_db=AIM_DB,
        max_extra_time_if_fragile=0.35,
    ),
    backend=Qnn(toolchain=TOOLCHAIN, simulation="fused"),
)
