"""Small generated models whose times, taken together, reveal each rate of a time table."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from ptqflow.core.plan import Precision

OPSET = 17
# Each probe repeats its layers, so that converting its input and output takes little of its time.
REPEATS = 3


class Probe:
    """A model that is built by chained calls, such as `probe.conv(16).activation("Relu")`."""

    def __init__(self, *shape: int) -> None:
        self.input_shape = self.shape = shape
        self.last = ir.val("x", ir.DataType.FLOAT, shape)
        graph = ir.Graph([self.last], [], nodes=[], opset_imports={"": OPSET}, name="probe")
        self._model = ir.Model(graph, ir_version=8)
        # Nodes that stay float in a static model, and so force conversions around them.
        self.floats: set[ir.Node] = set()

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
        self.floats.add(self._model.graph[-1])
        return self

    def then(self, operator: str, *operands: ir.Value | None, **attributes: Any) -> "Probe":
        name = f"node{len(self._model.graph)}"
        source, self.last = self.last, ir.val(f"{name}_result", ir.DataType.FLOAT, self.shape)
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
        name = f"constant{len(self._model.graph.initializers)}"
        value = ir.val(name, ir.DataType.FLOAT, array.shape, const_value=ir.tensor(array))
        self._model.graph.register_initializer(value)
        return value


def probes_to_time() -> Iterator[tuple[Probe, Precision]]:
    """Each probe, with each precision in which to time it."""
    yield from product([*_convs(), *_matmuls()], ("float", "integer", "weights", "dynamic"))
    yield from product(_between_convs(), ("float", "integer"))


def _convs() -> Iterator[Probe]:
    images = ((16, 96, 96), (48, 48, 48), (128, 24, 24), (384, 8, 8), (16, 4, 4))
    signals = (((32, 4000), 7), ((192, 400), 5), ((384, 200), 3))
    for shape, window in (*((image, 3) for image in images), *signals):
        probe = Probe(1, *shape)
        for _ in range(REPEATS):
            probe.conv(shape[0], window).activation("Relu")
        yield probe
    yield from _bottlenecks("Relu")
    depthwise = ((32, 96, 3), (72, 48, 3), (144, 48, 3), (120, 24, 5), (240, 24, 5), (640, 12, 5))
    for channels, side, window in depthwise:
        probe = Probe(1, channels, side, side)
        for _ in range(2 * REPEATS):
            probe.conv(channels, window, groups=channels).activation("Relu")
        yield probe
    for channels, window in ((16, 3), (32, 3), (16, 5), (32, 7), (64, 7)):
        yield Probe(1, 3, 192, 192).conv(channels, window, 2).conv(16, 1, 2)


def _bottlenecks(activation: str) -> Iterator[Probe]:
    for narrow, wide, side in ((16, 64, 96), (32, 192, 40), (96, 576, 16), (256, 1024, 8)):
        probe = Probe(1, narrow, side, side)
        for _ in range(REPEATS):
            probe.conv(wide).activation(activation).conv(narrow)
        yield probe


def _between_convs() -> Iterator[Probe]:
    yield from (*_bottlenecks("Sigmoid"), *_bottlenecks("HardSigmoid"))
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
        yield from (mixed, gated, sums, joins, resized.conv(16))
        yield Probe(1, 4 * channels, side, side).conv(16)
        yield Probe(1, 16, side, side).conv(4 * channels)
        # Without a Conv, a conversion changes only the type and not the layout.
        plain, rounded = Probe(side * side, channels), Probe(side * side, channels)
        for _ in range(REPEATS):
            plain.then("Sigmoid").then("Add", plain.last).then("Tanh").in_float()
            rounded.then("Add", rounded.last).then("Neg").in_float()
        yield from (plain, rounded)


def _matmuls() -> Iterator[Probe]:
    shapes = ((2048, 64, 192), (512, 192, 192), (128, 384, 1536), (24, 640, 2560), (2, 1024, 2048))
    for rows, narrow, wide in (*shapes, (4, 32, 32)):
        probe = Probe(1, rows, narrow)
        for _ in range(REPEATS):
            probe.matmul(wide).matmul(narrow)
        yield probe
