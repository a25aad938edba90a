"""Rockchip's NPUs, through the RKNN compiler. It runs a float node on the chip, in float16."""

import numpy as np
import onnx_ir as ir

from ptqflow.backends.target import PatternRule, Thrift, always
from ptqflow.backends.targets.chip import AIM_DB, Chip
from ptqflow.backends.targets.times import RKNN_TIMES
from ptqflow.core.plan import Plan
from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.runtime.session import Arithmetic
from ptqflow.runtime.toolchain import SCRIPTS, Toolchain
from ptqflow.transforms.rescale import AXES_AS_INPUT

# It refuses ONNX's own test models of these.
LACKING = (
    "AffineGrid BitShift If Loop NonMaxSuppression NonZero RNN Scan SplitToSequence Unique"
).split()

OPERATORS = (
    "Add AveragePool Concat GlobalAveragePool GlobalMaxPool HardSigmoid LeakyRelu Mul Pad "
    "ReduceMean Resize Sigmoid Sub Tanh".split()
)
# The compiler fails on these if their attributes are left out.
DEFAULTS: dict[str, dict[str, float]] = {
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LayerNormalization": {"axis": -1, "epsilon": 1e-5},
}
FUSED_ACTIVATIONS = ("LeakyRelu", "Sigmoid")
PATTERNS = {
    "SiLU": PatternRule.FUSED,
    "hard-swish": PatternRule.FUSED,
    "GELU": PatternRule.FLOAT,
    "LayerNorm": PatternRule.FLOAT,
    "attention": PatternRule.FLOAT,
}


class Rknn(Chip):
    def keeps_qparams(self, node: ir.Node) -> bool:
        return super().keeps_qparams(node) or edit.kind(node) == "AveragePool"

    def skipped_values(self, graph: ir.Graph) -> set[ir.Value]:
        """It fuses a Conv with an activation or an Add downstream. Of two Convs, the later."""
        order: dict[ir.Node | None, int] = {node: number for number, node in enumerate(graph)}
        gated = {match.input for match in self.fused_patterns(graph) if match.is_only_consumer}

        def is_fused(conv: ir.Node) -> bool:
            result, reader = conv.outputs[0], edit.only_consumer(conv.outputs[0])
            if reader is None or reader.op_type != "Add":
                return result in gated or edit.kind(reader) in FUSED_ACTIVATIONS
            other = edit.other_operand(reader, result)
            return other.const_value is None and order.get(other.producer(), -1) < order[conv]

        return {node.outputs[0] for node in graph if edit.kind(node) == "Conv" and is_fused(node)}

    def arithmetic(self) -> Arithmetic:
        return "fused"

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        editor = edit.Editor(model)
        _lower_zero_points(layers, plan)
        for node in list(model.graph):
            if node.op_type == "GlobalAveragePool" and plan.precision(node) == "integer":
                _pool_as_mean(editor, node)
            elif node.op_type in DEFAULTS:
                for default in ir.convenience.convert_attributes(DEFAULTS[node.op_type]):
                    node.attributes.setdefault(default.name, default)
            elif node.op_type == "DequantizeLinear":
                _dequantize_apart(editor, node, plan)
        super().finish(model, layers, plan)


def _lower_zero_points(layers: list[Layer], plan: Plan) -> None:
    """The compiler rounds weights again, to a step 128/127 as wide, if all zero points are 0."""
    stored = {
        edit.operand(edit.producer(layer.weight), index)
        for layer in layers
        if layer.name in plan.layers
        for index in (0, 2)
    }
    for value in stored:
        lowered = np.asarray(edit.constant(value)) - np.int8(1)
        value.const_value = ir.tensor(np.asarray(lowered), name=value.name)


def _pool_as_mean(editor: edit.Editor, pool: ir.Node) -> None:
    """The compiler rounds a pool's result on its input's grid, and a ReduceMean's on its own.

    A global mean has a far smaller range than its input: ResNet-18 lost 2.5 dB to that.
    """
    if (shape := pool.outputs[0].shape) is None:
        return
    pool.op_type, axes = "ReduceMean", list(range(2, len(shape)))
    if editor.graph.opset_imports[""] < AXES_AS_INPUT:
        pool.attributes.add(ir.AttrInt64s("axes", axes))
    else:
        editor.set_constant(pool, 1, np.array(axes, np.int64), f"{pool.name}_axes")


def _dequantize_apart(editor: edit.Editor, node: ir.Node, plan: Plan) -> None:
    """The compiler crashes if a float Conv and an integer Add read one DequantizeLinear.

    It also fails on one that is both read and an output.
    """
    result, uses = node.outputs[0], list(node.outputs[0].uses())
    floats = [use for use in uses if plan.precision(use.node) != "integer"]
    groups = [floats, [use for use in uses if use not in floats]]
    is_mixed = all(groups) and edit.activations(node)
    for group in filter(
        None, groups if result.is_graph_output() else groups[:1] if is_mixed else ()
    ):
        twin = editor.apply(node, node.op_type, node.inputs, f"{result.name}_apart")
        for reader, index in group:
            reader.replace_input_with(index, twin)


RKNN = Rknn(
    name="rknn",
    times=RKNN_TIMES,
    layers=frozenset(WEIGHTED),
    operators=dict.fromkeys(OPERATORS, always),
    patterns=PATTERNS,
    activation_dtypes=("int8",),
    float_dtypes=("float32",),
    modes=("auto", "static"),
    runs_float_nodes=False,
    rounds_constants=True,
    max_opset=19,
    symmetric_weights=True,
    lacks=frozenset(LACKING),
    toolchain=Toolchain(
        "Rockchip's RKNN simulator",
        "rknn-toolkit2",
        "pip install rknn-toolkit2",
        "rockchip.py",
        "emulator",
    ),
    export_scripts={"convert_rknn.py": SCRIPTS / "rockchip.py"},
    thrift=Thrift(aim_db=AIM_DB),
)
