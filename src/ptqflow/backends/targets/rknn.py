"""Rockchip's NPUs, through the RKNN compiler. Float nodes run on the chip too, in float16."""

import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ptqflow.backends.backend import Quantizers
from ptqflow.backends.full_integer import AIM_DB, FullInteger
from ptqflow.backends.operators import Operators, PatternRule, fused_patterns, names
from ptqflow.backends.target import Capabilities, Target
from ptqflow.backends.times import RKNN_TIMES
from ptqflow.core.goal import Goal
from ptqflow.core.plan import Plan
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.runtime.toolchain import SCRIPTS, Toolchain
from ptqflow.transforms.rescale import AXES_AS_INPUT

OPERATORS = Operators(
    kernels=names(
        "Add AveragePool Concat GlobalAveragePool GlobalMaxPool HardSigmoid LeakyRelu Mul Pad "
        "ReduceMean Resize Sigmoid Sub Tanh"
    ),
    patterns={
        "SiLU": PatternRule.FUSED,
        "hard-swish": PatternRule.FUSED,
        "GELU": PatternRule.FLOAT,
        "LayerNorm": PatternRule.FLOAT,
        "attention": PatternRule.FLOAT,
    },
    # The compiler refuses ONNX's own test models for these operators.
    unsupported=names(
        "AffineGrid BitShift If Loop NonMaxSuppression NonZero RNN Scan SplitToSequence Unique"
    ),
)
# The compiler fails on these operators unless their default attributes are written out.
DEFAULT_ATTRIBUTES: dict[str, dict[str, float]] = {
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LayerNormalization": {"axis": -1, "epsilon": 1e-5},
}
FUSED_ACTIVATIONS = ("LeakyRelu", "Sigmoid")
TOOLCHAIN = Toolchain(
    title="Rockchip's RKNN simulator",
    package="rknn-toolkit2",
    install="pip install rknn-toolkit2",
    script="rockchip.py",
    kind="emulator",
)


class Rknn(FullInteger):
    def quantizers(self, graph: ir.Graph) -> dict[ir.Node, Quantizers]:
        by_node = super().quantizers(graph)
        for node, quantizers in by_node.items():
            if edit.kind(node) == "AveragePool":
                quantizers.keeps_qparams = True
        for conv in _fused_convs(graph):
            by_node[conv].output_is_skipped = True
        return by_node

    def finish(self, model: ir.Model, layers: list[Layer], plan: Plan) -> None:
        editor = edit.Editor(model)
        _shift_zero_points(layers, plan)
        for node in list(model.graph):
            if node.op_type == "GlobalAveragePool" and plan.precision(node) == "integer":
                _pool_as_mean(editor, node)
            elif node.op_type in DEFAULT_ATTRIBUTES:
                for default in ir.convenience.convert_attributes(DEFAULT_ATTRIBUTES[node.op_type]):
                    node.attributes.setdefault(default.name, default)
            elif node.op_type == "DequantizeLinear":
                _split_dequantizer(editor, node, plan)

    def export(self, model: Path, folder: Path) -> None:
        shutil.copyfile(SCRIPTS / TOOLCHAIN.script, folder / "convert_rknn.py")


def _fused_convs(graph: ir.Graph) -> list[ir.Node]:
    """Find the Convs that the compiler fuses with the activation or the Add after them."""
    position: dict[ir.Node | None, int] = {node: number for number, node in enumerate(graph)}
    gated = {match.input for match in fused_patterns(graph, OPERATORS) if match.is_only_consumer}

    def is_fused(conv: ir.Node) -> bool:
        result, consumer = conv.outputs[0], edit.only_consumer(conv.outputs[0])
        if consumer is None or consumer.op_type != "Add":
            return result in gated or edit.kind(consumer) in FUSED_ACTIVATIONS
        # Of the two nodes that feed an Add, only the one that runs later is fused with it.
        other = edit.other_operand(consumer, result)
        return other.const_value is None and position.get(other.producer(), -1) < position[conv]

    return [node for node in graph if edit.kind(node) == "Conv" and is_fused(node)]


def _shift_zero_points(layers: list[Layer], plan: Plan) -> None:
    """Subtract 1 from the quantized weights and from their zero points, which changes no value.

    If all zero points were 0, the compiler would round the weights again, at 128/127 of the scale.
    """
    dequantizers = [edit.producer(layer.weight) for layer in layers if layer.name in plan.layers]
    # A set, because tied layers share their quantized weights.
    for value in {edit.operand(node, index) for node in dequantizers for index in (0, 2)}:
        shifted = np.asarray(edit.constant(value)) - np.int8(1)
        value.const_value = ir.tensor(np.asarray(shifted), name=value.name)


def _pool_as_mean(editor: edit.Editor, pool: ir.Node) -> None:
    """Use a ReduceMean, since the compiler forces a pool's output to keep the input's scale.

    That scale is far too coarse for a global mean. On ResNet-18 it lost 2.5 dB.
    """
    if (shape := pool.outputs[0].shape) is None:
        return
    pool.op_type, axes = "ReduceMean", list(range(2, len(shape)))
    if editor.graph.opset_imports[""] < AXES_AS_INPUT:
        pool.attributes.add(ir.AttrInt64s("axes", axes))
    else:
        editor.set_constant(pool, 1, np.array(axes, np.int64), f"{pool.name}_axes")


def _split_dequantizer(editor: edit.Editor, node: ir.Node, plan: Plan) -> None:
    """Give float consumers, integer consumers and a graph output each their own DequantizeLinear.

    The compiler crashes if one DQ feeds a float Conv and an integer Add, or a node and an output.
    """
    result = node.outputs[0]
    integers = [use for use in result.uses() if plan.precision(use.node) == "integer"]
    floats = [use for use in result.uses() if use not in integers]
    groups = [floats] if integers and edit.activations(node) else []
    if result.is_graph_output():
        groups = [floats, integers]
    for group in filter(None, groups):
        copy = editor.apply(node, node.op_type, node.inputs, f"{result.name}_apart")
        for consumer, index in group:
            consumer.replace_input_with(index, copy)


RKNN = Target(
    name="rknn",
    operators=OPERATORS,
    capabilities=Capabilities(
        modes=("auto", "static"),
        max_opset=19,
        float_dtypes=("float32",),
        symmetric_weights=True,
        runs_float_nodes=False,
    ),
    times=RKNN_TIMES,
    default_goal=Goal(min_predicted_db=AIM_DB),
    backend=Rknn(toolchain=TOOLCHAIN, simulation="fused"),
)
