"""What the operators between layers mean to a quantizer."""

import math

import onnx_ir as ir

from ptqflow.graph import edit

# Their results are values of their first input, so integer codes pass through unchanged.
MOVING = frozenset(
    "DepthToSpace Expand Flatten Gather MaxPool Reshape Resize Slice Split Squeeze Tile "
    "Transpose Unsqueeze".split()
)
# Each of their inputs is data.
COMBINING = frozenset({"Add", "Sub", "Mul", "Div", "Max", "Min", "Concat"})
# They read a tensor's shape, and none of its values.
SHAPE_OPERATORS = frozenset({"Shape", "Size"})
INTEGER_KERNELS = frozenset(
    "QLinearConv QLinearMatMul QGemm ConvInteger MatMulInteger MatMulIntegerToFloat MatMulNBits "
    "DynamicQuantizeMatMul DynamicQuantizeLSTM QAttention".split()
)
QUANTIZED = INTEGER_KERNELS | frozenset(
    "QuantizeLinear DequantizeLinear DynamicQuantizeLinear GatherBlockQuantized".split()
)
CODES = (ir.DataType.INT8, ir.DataType.UINT8)


def moves_values(node: ir.Node | None) -> bool:
    if node is None or edit.kind(node) not in MOVING:
        return False
    if node.op_type == "Resize":
        cropping = edit.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return edit.attribute(node, "mode", "nearest") == "nearest" and not cropping
    return node.op_type != "MaxPool" or len(node.outputs) == 1


def clamp_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """The limits of a Relu, or of a Clip whose limits are constant."""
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
    subgraphs = (node for function in model.functions.values() for node in function.all_nodes())
    return any(map(_reads_codes, (*model.graph.all_nodes(), *subgraphs)))


def _reads_codes(node: ir.Node) -> bool:
    if node.op_type not in ("Cast", "Gather"):
        return node.op_type in QUANTIZED
    stored = edit.operand(node).const_value
    return stored is not None and stored.dtype in CODES and len(stored.shape) > 1


def after_clamp(value: ir.Value) -> ir.Value:
    """The result of the Relu or Clip that alone reads `value`, or else `value`."""
    consumer = edit.only_consumer(value)
    return consumer.outputs[0] if consumer is not None and clamp_bounds(consumer) else value


def data_operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that hold values, and not sizes, limits, a condition or a layer's weights."""
    kind = edit.kind(node)
    if kind == "MatMul":
        return edit.activations(node)
    operands = [value for value in node.inputs if value is not None]
    return operands if kind in COMBINING else operands[1:] if kind == "Where" else operands[:1]


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """Those that an integer kernel takes as codes, which for some operators may be constants."""
    has_several = edit.kind(node) in (*COMBINING, "Where")
    return [v for v in data_operands(node) if v.const_value is None or not has_several]


def data_constants(node: ir.Node) -> list[ir.Value]:
    return [value for value in data_operands(node) if value not in data_inputs(node)]
