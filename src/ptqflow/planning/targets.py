"""The hardware that a model is quantized for, as data."""

from dataclasses import dataclass
from typing import Literal

from ptqflow.graph.layer import Layer
from ptqflow.numerics.grid import IntegerType, Scheme
from ptqflow.planning.options import QuantizeOptions
from ptqflow.runtime import host

TargetName = Literal["x86", "x86-vnni", "arm64"]

# Two products with a uint8 are summed in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 65 does not.
SAFE_REACH = 64
FULL_REACH = 127

# ONNX Runtime's CPU provider has integer kernels for these. HardSigmoid is emitted as an Add.
CPU_OPERATORS = frozenset(
    "Add Mul Concat AveragePool GlobalAveragePool Sigmoid LeakyRelu HardSigmoid".split()
)


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    saturates: bool
    activation_dtype: IntegerType = "uint8"
    operators: frozenset[str] = CPU_OPERATORS

    def activation_scheme(self, options: QuantizeOptions) -> Scheme:
        wanted = options.activation_dtype
        dtype = self.activation_dtype if wanted == "auto" else wanted
        return Scheme(dtype, options.activation_symmetric)

    def weight_scheme(self, layer: Layer, options: QuantizeOptions, in_kernel: bool) -> Scheme:
        """Depthwise kernels, and those for uint8 weights, widen before they add."""
        at_risk = in_kernel and options.weight_dtype == "int8" and not layer.is_depthwise
        reach = SAFE_REACH if self.saturates and at_risk else FULL_REACH
        return Scheme(options.weight_dtype, options.weight_symmetric, reach)


@dataclass(frozen=True)
class TargetChoice:
    target: TargetName = "x86"


TARGETS = {
    target.name: target
    for target in (
        Target("x86", "x86", saturates=True),
        Target("x86-vnni", "x86", saturates=False),
        Target("arm64", "arm64", saturates=False),
    )
}


def needs_exact_arithmetic(target: str) -> bool:
    """Whether this host's usual kernels would saturate on weights that the target's do not."""
    return not TARGETS[target].saturates and host.saturates()
