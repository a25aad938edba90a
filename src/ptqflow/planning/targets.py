"""The hardware that a model is quantized for, as data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ptqflow.base.errors import InputError
from ptqflow.numerics.grid import ActivationType, Scheme, WeightType
from ptqflow.planning.options import FloatType, Format, Mode, QuantizeOptions
from ptqflow.runtime import host
from ptqflow.runtime.session import Arithmetic

TargetName = Literal["x86", "x86-vnni", "arm64", "tensorrt", "npu"]
# Which tensors are rounded. kernels: those that ONNX Runtime's integer kernels need. inputs: what
# layers read, and a residual's skip input. throughout: all that the operators read and write.
Policy = Literal["kernels", "inputs", "throughout"]

# Two products with a uint8 are summed in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 65 does not.
SAFE_REACH = 64
FULL_REACH = 127

# ONNX Runtime's CPU provider has integer kernels for these. HardSigmoid is emitted as an Add.
CPU_OPERATORS = frozenset(
    "Add Mul Concat AveragePool GlobalAveragePool Sigmoid LeakyRelu HardSigmoid".split()
)
NPU_OPERATORS = CPU_OPERATORS | frozenset(
    "Sub GlobalMaxPool Pad ReduceMean Resize Softmax Tanh".split()
)


@dataclass(frozen=True)
class Target:
    """In each tuple of choices, the first is the target's own."""

    name: str
    architecture: str
    saturates: bool = False
    policy: Policy = "kernels"
    operators: frozenset[str] = CPU_OPERATORS
    activation_dtypes: tuple[ActivationType, ...] = ("uint8", "int8", "uint16", "int16")
    weight_dtypes: tuple[WeightType, ...] = ("int8", "uint8", "int4")
    float_dtypes: tuple[FloatType, ...] = ("float32", "float16", "bfloat16")
    modes: tuple[Mode, ...] = ("auto", "static", "dynamic", "weights", "float")
    formats: tuple[Format, ...] = ("qdq", "qoperator")
    always_symmetric: bool = False
    per_channel: bool = True
    power_of_two: bool = False
    integer_bias: bool = True

    def activation_scheme(self, options: QuantizeOptions) -> Scheme:
        wanted = options.activation_dtype
        dtype = self.activation_dtypes[0] if wanted == "auto" else wanted
        symmetric = self.always_symmetric or options.activation_symmetric
        return Scheme(dtype, symmetric, power_of_two=options.power_of_two)

    def weight_scheme(self, options: QuantizeOptions, summed_in_pairs: bool) -> Scheme:
        """Depthwise kernels, those for uint8 weights, and float ones do not sum in pairs."""
        if options.weight_dtype == "int4":
            return Scheme("int4", options.weight_symmetric)
        at_risk = self.saturates and summed_in_pairs and options.weight_dtype == "int8"
        reach = SAFE_REACH if at_risk else FULL_REACH
        return Scheme(options.weight_dtype, options.weight_symmetric, reach, options.power_of_two)

    def check(self, options: QuantizeOptions) -> None:
        """Refuse settings that contradict the target or each other."""
        if options.mode == "float" and options.float_dtype == "float32":
            raise InputError(
                "quantize.mode is float and float_dtype is float32, which changes nothing.\n"
                "Set float_dtype to float16 or bfloat16."
            )
        dtypes = {self.activation_scheme(options.changed_by([e])).dtype for e in options.operators}
        if options.format == "qoperator" and dtypes - {self.activation_scheme(options).dtype}:
            raise InputError(
                "QLinear operators take one activation_dtype for the whole model.\n"
                "Take it out of quantize.operators, or set quantize.format to qdq."
            )
        for entries in ([], *([entry] for entry in options.operators)):
            self.check_node(options.changed_by(entries))

    def check_node(self, options: QuantizeOptions) -> None:
        for conflict in self._conflicts(options):
            raise InputError(conflict)

    def _conflicts(self, options: QuantizeOptions) -> Iterator[str]:
        allowed: dict[str, tuple[object, ...]] = {
            "mode": self.modes,
            "format": self.formats,
            "activation_dtype": ("auto", *self.activation_dtypes),
            "weight_dtype": self.weight_dtypes,
            "float_dtype": self.float_dtypes,
            "weight_symmetric": (True,) if self.always_symmetric else (True, False),
            "power_of_two": (False, True) if self.power_of_two else (False,),
        }
        for key, choices in allowed.items():
            if (value := getattr(options, key)) not in choices:
                yield (
                    f"Target {self.name} cannot take quantize.{key}={str(value).lower()}.\n"
                    f"Valid values: {', '.join(map(str, choices)).lower()}."
                )
        if options.block and options.mode not in ("weights", "float"):
            yield (
                "No integer kernel takes int4 or blocked weights.\n"
                "Set quantize.mode to weights, which computes in float."
            )
        if options.has_wide_activations and options.mode == "dynamic":
            yield "ONNX measures dynamic grids in 8 bits only.\nSet quantize.mode to static."
        if options.format == "qoperator" and options.mode in ("auto", "static"):
            if options.has_wide_activations:
                yield "QLinear operators take 8 bits only.\nSet quantize.format to qdq."
            if (options.activation_dtype, options.weight_dtype) == ("int8", "uint8"):
                yield (
                    "No QLinear kernel multiplies int8 activations by uint8 weights.\n"
                    "Use int8 weights, or set quantize.format to qdq."
                )


@dataclass(frozen=True)
class TargetChoice:
    target: TargetName = "x86"


TARGETS = {
    target.name: target
    for target in (
        Target("x86", "x86", saturates=True),
        Target("x86-vnni", "x86"),
        Target("arm64", "arm64"),
        Target(
            "tensorrt",
            "gpu",
            policy="inputs",
            operators=frozenset({"Add"}),
            activation_dtypes=("int8",),
            weight_dtypes=("int8",),
            modes=("auto", "static", "float"),
            formats=("qdq",),
            always_symmetric=True,
            integer_bias=False,
        ),
        Target(
            "npu",
            "npu",
            policy="throughout",
            operators=NPU_OPERATORS,
            activation_dtypes=("int8", "int16"),
            weight_dtypes=("int8",),
            float_dtypes=("float32", "float16"),
            modes=("auto", "static", "float"),
            formats=("qdq",),
            always_symmetric=True,
            per_channel=False,
            power_of_two=True,
        ),
    )
}


def arithmetic_for(target: str) -> Arithmetic:
    """How this host must run a model, to get the results that the target would."""
    if TARGETS[target].policy != "kernels":
        return "simulated"
    return "exact" if not TARGETS[target].saturates and host.saturates() else "native"
