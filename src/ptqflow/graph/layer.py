"""`Layer` presents Conv, ConvTranspose, Gemm and MatMul alike, as a weight matrix and a bias."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ptqflow.core.quant_params import block_lengths
from ptqflow.graph import edit

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Layer:
    """A node with constant float32 weights, viewed as a (groups, outputs, inputs) matrix.

    For a Conv, a row of the matrix has all input channels of the first kernel position, then all
    those of the second, and so on. Saved plans hold quantized weights in this layout.
    A MatMul's bias is the constant of the Add after it.
    """

    node: ir.Node
    weight_index: int
    # The axis of the output channels in the stored weight.
    axis: int
    shape: tuple[int, ...]
    bias_add: ir.Node | None

    @classmethod
    def of(cls, node: ir.Node | None) -> "Layer | None":
        # Accepting more nodes here would change the normalized graph, and a saved plan needs its
        # exact graph. See `transforms/released.py`.
        if node is None or edit.kind(node) not in WEIGHTED:
            return None
        on_left = node.op_type == "MatMul" and edit.operand(node, 1).const_value is None
        index = 0 if on_left else 1
        weight, bias = edit.operand(node, index).const_value, edit.optional(node, 2)
        if weight is None or weight.dtype != ir.DataType.FLOAT or weight.size == 0:
            return None
        if len(weight.shape) < 2 or (bias is not None and bias.const_value is None):
            return None
        shape = tuple(weight.shape.numpy())
        axis = {
            "Conv": 0,
            "ConvTranspose": 1,
            "Gemm": 0 if edit.attribute(node, "transB") else 1,
            "MatMul": len(shape) - (2 if on_left else 1),
        }[node.op_type]
        plain_matmul = node.op_type == "MatMul" and not on_left and len(shape) == 2
        return cls(node, index, axis, shape, _bias_add(node, shape[1]) if plain_matmul else None)

    @classmethod
    def required(cls, node: ir.Node) -> "Layer":
        layer = cls.of(node)
        assert layer is not None
        return layer

    @property
    def name(self) -> str:
        return edit.name(self.node)

    @property
    def input(self) -> ir.Value:
        return edit.operand(self.node, 1 - self.weight_index)

    @property
    def weight(self) -> ir.Value:
        return edit.operand(self.node, self.weight_index)

    @property
    def output(self) -> ir.Value:
        return (self.bias_add or self.node).outputs[0]

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def is_plain(self) -> bool:
        """Whether each output row is the matrix times one input row, as integer kernels require."""
        if self.node.op_type == "MatMul":
            return self.weight_index == 1 and len(self.shape) == 2
        return self.node.op_type != "ConvTranspose" and not edit.attribute(self.node, "transA")

    @property
    def is_depthwise(self) -> bool:
        return self.is_conv and self.shape[:2] == (self.groups, 1)

    @property
    def shares_weight(self) -> bool:
        return len(self.weight.uses()) > 1

    @property
    def groups(self) -> int:
        return int(edit.attribute(self.node, "group", 1)) if self.is_conv else 1

    @property
    def channels(self) -> int:
        return self.shape[self.axis]

    @property
    def fan_in(self) -> int:
        return math.prod(self.shape) // self.channels

    @property
    def taps(self) -> int:
        """The number of positions in a Conv's kernel."""
        return math.prod(self.shape[2:]) if self.is_conv else 1

    @property
    def channel_axis(self) -> int:
        """The axis of the channels in the layer's input and output."""
        return 1 if self.node.op_type.startswith("Conv") else -1

    @property
    def bias_port(self) -> tuple[ir.Node, int] | None:
        """The node and input position for the bias. None for a MatMul without an Add after it."""
        if self.bias_add is not None:
            return self.bias_add, int(self.bias_add.inputs[0] is self.node.outputs[0])
        return None if self.node.op_type == "MatMul" else (self.node, 2)

    def bias(self) -> np.ndarray | None:
        return edit.constant(edit.optional(*self.bias_port)) if self.bias_port else None

    def matrix(self) -> np.ndarray:
        weight = np.asarray(edit.constant(self.weight))
        weight = np.moveaxis(weight, 1, -1) if self.is_conv else np.moveaxis(weight, self.axis, 0)
        return weight.reshape(self.groups, -1, self.fan_in)

    def as_weight(self, matrix: np.ndarray) -> np.ndarray:
        """Convert weights or per-block scales from the layout of `matrix()` to the node's own."""
        stored, moved = (1, -1) if self.is_conv else (self.axis, 0)
        shape = (*np.moveaxis(np.broadcast_to(0, self.shape), stored, moved).shape[:-1], -1)
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(shape), moved, stored))

    def by_input_channel(self, matrix: np.ndarray) -> np.ndarray:
        """Reshape a plain layer's matrix to (groups, outputs, kernel positions, input channels)."""
        return matrix.reshape(*matrix.shape[:2], -1, self.fan_in // self.taps)

    def blocks(self, size: int | None) -> tuple[int, ...] | None:
        """Return the lengths of a row's blocks, or None for no blocks. Each block has one scale."""
        lengths = block_lengths(self.fan_in // self.taps, size) if size and self.is_plain else None
        return lengths and lengths * self.taps

    def store(
        self, editor: edit.Editor, matrix: np.ndarray | None = None, bias: np.ndarray | None = None
    ) -> None:
        if matrix is not None:
            weight = self.as_weight(matrix.astype(np.float32))
            editor.set_constant(self.node, self.weight_index, weight, f"{self.name}.weight")
        if bias is not None:
            assert self.bias_port is not None
            editor.set_constant(*self.bias_port, bias.astype(np.float32), f"{self.name}.bias")

    def scale_outputs(self, editor: edit.Editor, factors: np.ndarray) -> None:
        bias = self.bias()
        matrix = self.matrix() * factors.astype(np.float32).reshape(self.groups, -1, 1)
        self.store(editor, matrix, None if bias is None else bias * factors)

    def scale_inputs(self, editor: edit.Editor, factors: np.ndarray) -> None:
        by_channel = factors.astype(np.float32).reshape(self.groups, 1, 1, -1)
        self.store(editor, self.by_input_channel(self.matrix()) * by_channel)


def layers_of(graph: ir.Graph) -> list[Layer]:
    return [layer for node in graph if (layer := Layer.of(node))]


def layer_upstream(value: ir.Value) -> Layer | None:
    """Return the layer whose output, bias included, is `value`."""
    producer = value.producer()
    candidates = [producer]
    if producer is not None and edit.kind(producer) == "Add":
        candidates = [source.producer() for source in edit.activations(producer)]
    layers = (Layer.of(candidate) for candidate in candidates)
    return next((layer for layer in layers if layer and layer.output is value), None)


def _bias_add(node: ir.Node, channels: int) -> ir.Node | None:
    consumer = edit.only_consumer(node.outputs[0])
    if consumer is None or edit.kind(consumer) != "Add":
        return None
    bias = edit.other_operand(consumer, node.outputs[0]).const_value
    return consumer if bias is not None and bias.shape.numpy() == (channels,) else None
