"""A rough model of time on a CPU, in units of one float multiply-add.

It is the same on every host, so that a plan never depends on the machine that made it.
"""

import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer

INTEGER_MULTIPLY = 0.5
# One element read from memory, computed on and written back, in float.
ELEMENT_PASS = 8.0
# A pass to quantize or dequantize, and for images one more to change the layout.
CONVERSION = {1: 2 * ELEMENT_PASS, -1: ELEMENT_PASS}
# About 30 microseconds.
NEGLIGIBLE = 1e6


class Costs:
    """Sizes come from calibration, or without it from the shapes that the model states."""

    def __init__(self, statistics: Statistics | None) -> None:
        self._statistics = statistics or {}

    def size(self, value: ir.Value) -> float:
        if entry := self._statistics.get(edit.name(value)):
            return entry.size
        size = 1.0
        for length in value.shape or ():
            size *= length if isinstance(length, int) and length > 0 else 1
        return size

    def in_float(self, layer: Layer) -> float:
        """With few positions, reading the weights takes longer than multiplying by them."""
        multiplies = self.size(layer.output) * layer.fan_in
        return multiplies + layer.channels * layer.fan_in * ELEMENT_PASS

    def saving(self, layer: Layer) -> float:
        return self.in_float(layer) * (1 - INTEGER_MULTIPLY)
