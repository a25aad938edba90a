"""Small generated models whose times, taken together, reveal each rate of a time table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.core.plan import Precision

OPSET = 17
# Each pattern is repeated, so that most layers get their input in the layout that they prefer.
REPEATS = 3


class Probe:
    """A chain of nodes. Each method appends one, and returns the probe."""

    def __init__(self, *shape: int) -> None:
        self.input_shape = self.shape = shape
        self.last = self._tensor("x", shape)
        graph = ir.Graph([self.last], [], nodes=[], opset_imports={"": OPSET}, name="probe")
        self._model = ir.Model(graph, ir_version=8)
        # Nodes that stay float in a static model, and so force conversions around them.
        self.floats: set[str] = set()

    def model(self) -> ir.Model:
        self._model.graph.outputs[:] = [self.last]
        return self._model

    def conv(self, channels: int, window: int = 1, stride: int = 1, groups: int = 1) -> "Probe":
        batch, inputs, *sides = self.shape
        weight = self._weights(channels, inputs // groups, *[window] * len(sides))
        self.shape = (batch, channels, *(math.ceil(side / stride) for side in sides))
        geometry = {"strides": [stride] * len(sides), "pads": [window // 2] * 2 * len(sides)}
        return self.then("Conv", weight, self._weights(channels), group=groups, **geometry)

    def matmul(self, channels: int) -> "Probe":
        weight = self._weights(self.shape[-1], channels)
        self.shape = (*self.shape[:-1], channels)
        return self.then("MatMul", weight).then("Add", self._weights(channels))

    def activation(self, kind: str) -> "Probe":
        """Append a Relu, or x * gate(x) for the gate `kind`, as in SiLU and hard-swish."""
        source = self.last
        self.then(kind)
        return self if kind == "Relu" else self.then("Mul", source)

    def in_float(self) -> "Probe":
        self.floats.add(f"node{len(self._model.graph) - 1}")
        return self

    def then(self, operator: str, *operands: ir.Value | None, **attributes: Any) -> "Probe":
        name = f"node{len(self._model.graph)}"
        source, self.last = self.last, self._tensor(f"{name}_result", self.shape)
        node = ir.node(operator, [source, *operands], attributes, outputs=[self.last], name=name)
        self._model.graph.append(node)
        return self

    def join(self, other: ir.Value) -> "Probe":
        self.shape = (self.shape[0], 2 * self.shape[1], *self.shape[2:])
        return self.then("Concat", other, axis=1)

    def upsample(self) -> "Probe":
        self.shape = (*self.shape[:2], *(2 * side for side in self.shape[2:]))
        scales = self._constant(np.array([1, 1, 2, 2], np.float32))
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.then("Resize", None, scales, **rounding)

    def _weights(self, *shape: int) -> ir.Value:
        random = np.random.default_rng(len(self._model.graph.initializers))
        spread = np.float32(3 / math.sqrt(math.prod(shape) / shape[0]))
        return self._constant((random.random(shape, np.float32) - np.float32(0.5)) * spread)

    def _constant(self, array: np.ndarray) -> ir.Value:
        graph = self._model.graph
        value = self._tensor(f"constant{len(graph.initializers)}", array.shape)
        value.const_value = ir.tensor(array, name=value.name)
        graph.register_initializer(value)
        return value

    @staticmethod
    def _tensor(name: str, shape: tuple[int, ...]) -> ir.Value:
        return ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(shape))


@dataclass(frozen=True)
class Trial:
    """A probe, and the precisions in which to time it."""

    probe: Probe
    precisions: tuple[Precision, ...] = ("float", "integer")


ALL_PRECISIONS: tuple[Precision, ...] = ("float", "integer", "weights", "dynamic")


def trials() -> Iterator[Trial]:
    yield from _convs()
    yield from _between_convs()
    yield from _matmuls()


def _convs() -> Iterator[Trial]:
    for channels, side in ((16, 96), (48, 48), (128, 24), (384, 8), (16, 4)):
        probe = Probe(1, channels, side, side)
        for _ in range(REPEATS):
            probe.conv(channels, 3).activation("Relu")
        yield Trial(probe, ALL_PRECISIONS)
    for narrow, wide, side in ((16, 64, 96), (32, 192, 40), (96, 576, 16), (256, 1024, 8)):
        for kind in ("Relu", "Sigmoid", "HardSigmoid"):
            probe = Probe(1, narrow, side, side)
            for _ in range(REPEATS):
                probe.conv(wide).activation(kind).conv(narrow)
            yield Trial(probe, ALL_PRECISIONS) if kind == "Relu" else Trial(probe)
    depthwise = ((32, 96, 3), (72, 48, 3), (144, 48, 3), (120, 24, 5), (240, 24, 5), (640, 12, 5))
    for channels, side, window in depthwise:
        probe = Probe(1, channels, side, side)
        for _ in range(2 * REPEATS):
            probe.conv(channels, window, groups=channels).activation("Relu")
        yield Trial(probe, ALL_PRECISIONS)
    for channels, window in ((16, 3), (32, 3), (16, 5), (32, 7), (64, 7)):
        yield Trial(Probe(1, 3, 192, 192).conv(channels, window, 2).conv(16, 1, 2), ALL_PRECISIONS)
    for channels, length, window in ((32, 4000, 7), (192, 400, 5), (384, 200, 3)):
        probe = Probe(1, channels, length)
        for _ in range(REPEATS):
            probe.conv(channels, window).activation("Relu")
        yield Trial(probe, ALL_PRECISIONS)


def _between_convs() -> Iterator[Trial]:
    for channels, side in ((32, 96), (64, 40), (192, 20)):
        mixed, gated, sums, joins, resized = (Probe(1, channels, side, side) for _ in range(5))
        for _ in range(REPEATS):
            mixed.conv(channels).conv(channels).in_float()
            skip = sums.conv(channels).last
            sums.conv(channels).then("Add", skip)
            skip = joins.conv(channels).last
            joins.conv(channels).join(skip).conv(channels)
            resized.conv(channels, stride=2).upsample()
            gated.conv(channels).activation("Sigmoid").conv(channels).in_float()
            gated.then("Tanh").in_float().conv(channels).in_float()
        narrowing = Probe(1, 4 * channels, side, side).conv(16)
        widening = Probe(1, 16, side, side).conv(4 * channels)
        yield from map(Trial, (mixed, gated, sums, joins, resized.conv(16), narrowing, widening))
        # Without a Conv, a conversion changes only the type and not the layout.
        plain, rounded = Probe(side * side, channels), Probe(side * side, channels)
        for _ in range(REPEATS):
            plain.then("Sigmoid").then("Add", plain.last).then("Tanh").in_float()
            rounded.then("Add", rounded.last).then("Neg").in_float()
        yield from map(Trial, (plain, rounded))


def _matmuls() -> Iterator[Trial]:
    shapes = ((2048, 64, 192), (512, 192, 192), (128, 384, 1536), (24, 640, 2560), (2, 1024, 2048))
    for rows, narrow, wide in (*shapes, (4, 32, 32)):
        probe = Probe(1, rows, narrow)
        for _ in range(REPEATS):
            probe.matmul(wide).matmul(narrow)
        yield Trial(probe, ALL_PRECISIONS)
