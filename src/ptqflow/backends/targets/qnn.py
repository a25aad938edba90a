"""Qualcomm's Hexagon Tensor Processor (HTP), through ONNX Runtime's QNN provider.

A kernel reads and writes one width, 8 bits or 16, and a pair of grids converts between them.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ptqflow.backends.htp.clamps import write_clamp
from ptqflow.backends.htp.masks import drop_nan_guard, gather_from_flat
from ptqflow.backends.htp.multipliers import suited_scales
from ptqflow.backends.htp.patterns import write_gelu, write_layer_norm
from ptqflow.backends.target import OperatorRule, PatternRule, Thrift, always
from ptqflow.backends.targets.chip import AIM_DB, Chip
from ptqflow.backends.targets.times import HTP_TIMES
from ptqflow.calibration.result import Statistics
from ptqflow.core.plan import STATIC, Plan
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.patterns.activations import is_exact_gelu
from ptqflow.graph.patterns.layer_norm import terms_of
from ptqflow.graph.patterns.match import Match
from ptqflow.graph.qdq import dequantized_constant
from ptqflow.runtime.session import Arithmetic
from ptqflow.runtime.toolchain import Toolchain

# It refuses ONNX's own test models of these.
LACKING = (
    "Acos Acosh AffineGrid Asinh Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu "
    "Col2Im Compress Cosh DFT DeformConv Det Erf GlobalLpPool Hardmax If Loop MaxUnpool RNN "
    "ReduceL1 ReduceLogSum ReduceProd ReverseSequence STFT Scan Shrink Sinh Softsign "
    "SplitToSequence Trilu Unique"
).split()


def _div(node: ir.Node) -> str | None:
    return None if edit.operand(node, 1).const_value else "a rounded divisor may be zero"


def _pad(node: ir.Node) -> str | None:
    return "a grid may not hold its filler" if edit.scalar(edit.optional(node, 2)) else None


def _table_of(node: ir.Node) -> np.ndarray | None:
    """That of an embedding. HTP v68 has no float Gather."""
    table = edit.constant(edit.operand(node)) if edit.kind(node) == "Gather" else None
    is_float = table is not None and table.dtype == np.float32 and table.size
    return table if table is not None and is_float and np.isfinite(table).all() else None


OPERATORS: dict[str, OperatorRule] = {"Div": _div, "Pad": _pad} | dict.fromkeys(
    "Abs Add AveragePool Concat Elu GlobalAveragePool GlobalMaxPool HardSigmoid LeakyRelu "
    "LogSoftmax MatMul Max Min Mul Neg ReduceMean ReduceSum Resize Sigmoid Softmax Sub Tanh "
    "Where".split(),
    always,
)
WIDE_SQUASHING = {"Sigmoid": (2.0**-16, 0), "Tanh": (2.0**-15, 2**15)}
PATTERNS = {
    "SiLU": PatternRule.BY_OPERATOR,
    "hard-swish": PatternRule.ALIGNED,
    "GELU": PatternRule.FUSED,
    "LayerNorm": PatternRule.FUSED,
    "attention": PatternRule.BY_OPERATOR,
}


class Qnn(Chip):
    def pattern_rule(self, match: Match) -> PatternRule:
        if match.name == "GELU" and not is_exact_gelu(match):
            return PatternRule.ALL_OR_NONE
        if match.name == "LayerNorm" and terms_of(match) is None:
            return PatternRule.FLOAT
        return super().pattern_rule(match)

    def obstacle(self, node: ir.Node, statistics: Statistics | None) -> str | None:
        return super().obstacle(node, statistics) if _table_of(node) is None else None

    def coded_inputs(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in super().coded_inputs(node) if value.const_value is None]

    def keeps_qparams(self, node: ir.Node) -> bool:
        return super().keeps_qparams(node) and edit.operand(node).const_value is None

    def adapt_node(
        self,
        editor: edit.Editor,
        node: ir.Node,
        tensor_qparams: dict[ir.Value, QuantParams],
        plan: Plan,
    ) -> None:
        super().adapt_node(editor, node, tensor_qparams, plan)
        if (table := _table_of(node)) is not None:
            name, qparams = f"{node.name}.table", tensor_qparams[node.outputs[0]]
            editor.set_input(node, 0, dequantized_constant(editor, node, name, table, qparams))

    def narrow_inputs(self, node: ir.Node) -> tuple[int, ...]:
        """The provider would round a product's second operand to 8 bits itself, and unseen."""
        return (1,) if edit.kind(node) == "MatMul" and len(edit.activations(node)) == 2 else ()

    def fuses(self, value: ir.Value) -> bool:
        """A layer and its bias. It refuses a layer whose clamp comes before any grid."""
        layer = Layer.of(value.producer())
        return layer is not None and layer.output is not value

    def skipped_values(self, graph: ir.Graph) -> set[ir.Value]:
        """It computes x * sigmoid(x) from one table."""
        return {m.gate.outputs[0] for m in find_patterns(graph) if m.name == "SiLU" and m.gate}

    def fixed_qparams(self, node: ir.Node, scheme: Scheme) -> QuantParams | None:
        """A table's rows keep its grid. The provider replaces any other of a squashing node."""
        if (table := _table_of(node)) is not None:
            return scheme.fit(table.min(), table.max())
        if scheme.bits == 8 or node.op_type not in WIDE_SQUASHING:
            return None
        scale, zero_point = WIDE_SQUASHING[node.op_type]
        return QuantParams(
            scheme, np.asarray(scale, np.float32), np.asarray(zero_point, scheme.storage)
        )

    def arithmetic(self) -> Arithmetic:
        return "fused"

    def adjust_weight_qparams(
        self, qparams: QuantParams, input_qparams: QuantParams, output_qparams: QuantParams
    ) -> QuantParams:
        return replace(qparams, scale=suited_scales(qparams.scale, input_qparams, output_qparams))

    def adapt_patterns(self, editor: edit.Editor, plan: Plan) -> None:
        for match in self.fused_patterns(editor.graph):
            if match.name == "LayerNorm" and plan.precision(match.nodes[-1]) in STATIC:
                write_layer_norm(editor, match)

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        """Erf has no kernel in any type, so a GELU that stays float is respelled too."""
        editor = edit.Editor(model)
        for match in self.fused_patterns(model.graph):
            if match.name == "GELU":
                write_gelu(editor, match, plan.precision(match.nodes[-1]) in STATIC)
        for node in model.graph:
            if plan.precision(node) in STATIC and roles.clamp_bounds(node):
                write_clamp(editor, node)
            elif edit.kind(node) == "Pad" and plan.precision(node) not in STATIC:
                _keep_float(editor, node)
            elif edit.kind(node) == "IsNaN":
                drop_nan_guard(editor, node)
            elif edit.kind(node) == "GatherND":
                gather_from_flat(editor, node)
        super().finish(model, layers, plan)


def _keep_float(editor: edit.Editor, node: ir.Node) -> None:
    """Between two grids the provider would run it on codes, and get a Pad's filler wrong."""
    if edit.kind((source := edit.operand(node)).producer()) == "DequantizeLinear":
        least = editor.constant(f"{node.name}_least", np.float32(np.finfo(np.float16).min))
        node.replace_input_with(0, editor.apply(node, "Max", [source, least], f"{node.name}_float"))


QNN = Qnn(
    name="qnn",
    times=HTP_TIMES,
    layers=frozenset(WEIGHTED),
    operators=OPERATORS,
    patterns=PATTERNS,
    activation_dtypes=("uint8", "uint16"),
    wide_dtype="uint16",
    float_dtypes=("float32",),
    modes=("auto", "static"),
    runs_float_nodes=False,
    rounds_constants=True,
    rounds_masks=True,
    symmetric_weights=True,
    # With attention and the residual stream rounded too, a transformer needs more than a CPU's
    # 3%. By the prices of ViT-B and Swin, 30% buy 14 and 8 dB.
    thrift=Thrift(for_a_db=0.06, at_most=0.35, aim_db=AIM_DB),
    # That of uint16 grids. Gelu needs 20.
    min_opset=21,
    lacks=frozenset(LACKING),
    toolchain=Toolchain(
        "Qualcomm's HTP emulator",
        "onnxruntime-qnn",
        "pip install onnxruntime-qnn",
        "htp.py",
        "emulator",
    ),
    compiles_context=True,
)
