"""Classify operators and their inputs by what they mean to a quantizer."""

import math
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.storage import all_graphs

# These operators only move or select values of their first input, so their output can share its
# scale and zero point.
MOVING = frozenset(
    "DepthToSpace Expand Flatten Gather MaxPool Reshape Resize Slice Split Squeeze Tile "
    "Transpose Unsqueeze".split()
)
# Every input of these operators holds data, and none holds a shape, an axis or the like.
COMBINING = frozenset({"Add", "Sub", "Mul", "Div", "Max", "Min", "Concat"})
# These operators read a tensor's shape, and none of its values.
SHAPE_OPERATORS = frozenset({"Shape", "Size"})
INTEGER_KERNELS = frozenset(
    "QLinearConv QLinearMatMul QGemm ConvInteger MatMulInteger MatMulIntegerToFloat MatMulNBits "
    "DynamicQuantizeMatMul DynamicQuantizeLSTM QAttention".split()
)
QUANTIZED_OPERATORS = INTEGER_KERNELS | frozenset(
    "QuantizeLinear DequantizeLinear DynamicQuantizeLinear GatherBlockQuantized".split()
)
INT8_TYPES = (ir.DataType.INT8, ir.DataType.UINT8)
# These operators are never converted to 16-bit floats, for one of three reasons: an attribute sets
# the output type (Cast), the values count too high for 16 bits (Range), or ONNX's definition has a
# float32 constant (MeanVarianceNormalization).
KEEP_TYPE = frozenset(
    "Cast CastLike ConstantOfShape CumSum EyeLike MeanVarianceNormalization Range".split()
)
# By operator: the type parameters in its schema that are cast together with the output's type.
# ONNX lets these types differ from the output's, but ONNX Runtime does not.
TIED_TYPES = {"Attention": ("T2", "U"), "RMSNormalization": ("T",)}


def moves_values(node: ir.Node | None) -> bool:
    if node is None or edit.kind(node) not in MOVING:
        return False
    if node.op_type == "Resize":
        cropping = edit.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return edit.attribute(node, "mode", "nearest") == "nearest" and not cropping
    return node.op_type != "MaxPool" or len(node.outputs) == 1


def clamp_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """Return the limits of a Relu, or of a Clip whose limits are constant."""
    if edit.kind(node) == "Relu":
        return 0.0, math.inf
    if node is None or edit.kind(node) != "Clip":
        return None
    low = -math.inf if edit.optional(node, 1) is None else edit.scalar(node.inputs[1])
    high = math.inf if edit.optional(node, 2) is None else edit.scalar(node.inputs[2])
    return None if low is None or high is None else (low, high)


def hard_sigmoid_terms(node: ir.Node) -> tuple[float, float]:
    return edit.attribute(node, "alpha", 0.2), edit.attribute(node, "beta", 0.5)


def is_quantized(model: ir.Model) -> bool:
    return any(_reads_quantized_values(node) for graph in all_graphs(model) for node in graph)


def _reads_quantized_values(node: ir.Node) -> bool:
    if node.op_type not in ("Cast", "Gather"):
        return node.op_type in QUANTIZED_OPERATORS
    stored = edit.operand(node).const_value
    return stored is not None and stored.dtype in INT8_TYPES and len(stored.shape) > 1


def after_clamp(value: ir.Value) -> ir.Value:
    """If a Relu or Clip is the only consumer of `value`, return its output. Otherwise `value`."""
    consumer = edit.only_consumer(value)
    return consumer.outputs[0] if consumer is not None and clamp_bounds(consumer) else value


def data_operands(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that hold data, as opposed to sizes, limits, conditions and weights."""
    kind = edit.kind(node)
    if kind == "MatMul":
        return edit.activations(node)
    operands = [value for value in node.inputs if value is not None]
    if kind in COMBINING:
        return operands
    return operands[1:] if kind == "Where" else operands[:1]


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """Like `data_operands`, but leave out the constants of an operator such as Add or Concat."""
    has_several = edit.kind(node) in (*COMBINING, "Where")
    return [v for v in data_operands(node) if v.const_value is None or not has_several]


def data_constants(node: ir.Node) -> list[ir.Value]:
    """Return the constants that an operator such as Add or Concat combines with activations."""
    return [value for value in data_operands(node) if value not in data_inputs(node)]


def is_square(node: ir.Node | None) -> bool:
    if node is not None and edit.kind(node) == "Pow":
        return edit.scalar(node.inputs[1]) == 2
    return node is not None and edit.kind(node) == "Mul" and node.inputs[0] is node.inputs[1]


def retypable(node: ir.Node, opset: int, dtype: str) -> tuple[list[int], list[ir.Value]] | None:
    """Return the input indices and the outputs whose type changes when the node runs in `dtype`.

    Return None if the node cannot run in `dtype`.
    """
    kind = edit.kind(node)
    if node.op_type == "MatMulNBits":
        return [0, 2], list(node.outputs)  # The input and the scales.
    if kind in KEEP_TYPE or any(edit.subgraphs(node)) or not onnx.defs.has(kind, opset):
        return None
    schema = onnx.defs.get_schema(kind, opset)
    shared = schema.outputs[0].type_str
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    if f"tensor({dtype})" not in allowed.get(shared, ()):
        return None

    def shares(formals: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> bool:
        return formals[min(index, len(formals) - 1)].type_str in (shared, *TIED_TYPES.get(kind, ()))

    # Boolean inputs, such as Attention's mask, keep their type.
    numeric = [n for n, v in enumerate(node.inputs) if v and v.dtype != ir.DataType.BOOL]
    inputs = [n for n in numeric if shares(schema.inputs, n)]
    outputs = [v for n, v in enumerate(node.outputs) if v.name and shares(schema.outputs, n)]
    return (inputs, outputs) if inputs and outputs else None
