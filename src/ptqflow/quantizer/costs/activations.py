"""The noise at the model's outputs that comes from quantizing one activation."""

import functools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ptqflow.calibration.result import Statistics
from ptqflow.core.quant_params import QuantParams
from ptqflow.core.sensitivity import Sensitivities, Sensitivity
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import Layer
from ptqflow.quantizer.costs.choices import Choices
from ptqflow.quantizer.fitting.activations import ActivationFitter, clipped_constant

# The variance of float16's relative rounding error is step^2 / 12. The relative step lies between
# 2^-11 and 2^-10, so its square is taken as 2^-21.
FLOAT16_VARIANCE = 2.0**-21 / 12


class ActivationNoise:
    """Predicts the output noise from quantizing each activation, for each kind of precision.

    Scales are fitted only once, with as many nodes integer as possible. Another mix of precisions
    would get nearly the same scales.
    """

    def __init__(
        self, choices: Choices, statistics: Statistics, sensitivities: Sensitivities
    ) -> None:
        self._statistics, self._sensitivities = statistics, sensitivities
        fitter = ActivationFitter(choices.preferred, statistics, choices.settings, "integer")
        self._qparams = fitter.fit(for_costs=True)
        self._int16 = choices.target.activation_scheme(choices.settings.general, "integer16")
        self._static = functools.cache(self._noise)

    def qparams(self, value: ir.Value) -> QuantParams | None:
        return self._qparams.get(edit.name(value))

    def static(self, value: ir.Value) -> float:
        """Return the noise if all consumers read the tensor quantized."""
        return self._static(value, self._sensitivity(value), in_16_bits=False)

    def static_input(self, layer: Layer) -> float:
        """Return the noise if only this layer reads its input quantized."""
        return self._static(layer.input, self._input_sensitivity(layer), in_16_bits=False)

    def dynamic(self, values: Iterable[ir.Value]) -> float:
        return sum(s.dynamic_noise for s in map(self._sensitivity, values) if s)

    def dynamic_input(self, layer: Layer) -> float:
        sensitivity = self._input_sensitivity(layer)
        return sensitivity.dynamic_noise if sensitivity else 0.0

    def int16(self, value: ir.Value) -> float:
        return self._noise(value, self._sensitivity(value), in_16_bits=True)

    def float16(self, values: Iterable[ir.Value]) -> float:
        sensitivities = map(self._sensitivity, values)
        return sum(s.of_relative_error(FLOAT16_VARIANCE) for s in sensitivities if s)

    def constant_operands(self, node: ir.Node) -> float:
        """Return the noise from the constants that the target quantizes like activations."""
        sensitivity, noise = self._sensitivity(node.outputs[0]), 0.0
        for value in roles.data_constants(node):
            array, qparams = clipped_constant(value, self._statistics), self.qparams(value)
            if sensitivity is None or qparams is None or not array.size:
                continue
            # In a Mul or Div, the constant's error scales with the output. Elsewhere it is added.
            error = qparams.fake_quantize(array).astype(np.float64) - array
            if node.op_type in ("Mul", "Div"):
                relative = np.divide(error, array, out=np.zeros_like(error), where=array != 0)
                noise += sensitivity.of_relative_error(float(np.square(relative).mean()))
            else:
                noise += float(sensitivity.power.sum() * np.square(error).mean())
        return noise

    def _sensitivity(self, value: ir.Value) -> Sensitivity | None:
        return self._sensitivities.activations.get(edit.name(value))

    def _input_sensitivity(self, layer: Layer) -> Sensitivity | None:
        if edit.only_consumer(layer.input) is None:
            return self._sensitivities.inputs.get(layer.name)
        return self._sensitivity(layer.input)

    def _noise(self, value: ir.Value, sensitivity: Sensitivity | None, in_16_bits: bool) -> float:
        if sensitivity is None or (qparams := self.qparams(value)) is None:
            return 0.0
        observed = self._statistics[edit.name(value)]
        if in_16_bits:
            qparams = self._int16.fit(observed.minimum, observed.maximum)
        # A tensor with few distinct values, such as 8-bit pixels, fits an asymmetric range exactly.
        if observed.is_discrete and not qparams.scheme.symmetric:
            return 0.0
        return sensitivity.noise(qparams, observed.minimum, observed.maximum)
