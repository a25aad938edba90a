"""A target described as data, and the types that it gives a node under the user's settings."""

from dataclasses import dataclass, field

from ptqflow.backends.backend import Backend
from ptqflow.backends.operators import Operators
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.goal import Goal
from ptqflow.core.options import FloatType, Format, Mode, QuantizeOptions
from ptqflow.core.plan import Precision
from ptqflow.core.quant_params import ActivationType, Scheme, WeightType
from ptqflow.core.time_table import TimeTable
from ptqflow.transforms.opset import MAX_OPSET

# The largest magnitude of a quantized weight. REDUCED_RANGE is for x86 without VNNI, which adds two
# uint8 x int8 products in an int16: 2 * 255 * 64 fits, and 2 * 255 * 65 saturates.
REDUCED_RANGE = 64
FULL_RANGE = 127


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The types and formats that a target takes. The first in each tuple is its default."""

    modes: tuple[Mode, ...] = ("auto", "static", "float")
    formats: tuple[Format, ...] = ("qdq",)
    # The writer converts a model whose opset is outside this range.
    min_opset: int = 0
    max_opset: int = MAX_OPSET

    activation_dtypes: tuple[ActivationType, ...] = ("int8",)
    weight_dtypes: tuple[WeightType, ...] = ("int8",)
    float_dtypes: tuple[FloatType, ...] = ("float32", "float16", "bfloat16")
    # The type of a layer that is too sensitive for integers, unless quantize.float_dtype is set.
    sensitive_dtype: FloatType = "float32"
    # If set, a sensitive layer gets activations of this 16-bit type in place of floats.
    int16_dtype: ActivationType | None = None

    # True where the kernels take no zero point.
    symmetric_activations: bool = False
    symmetric_weights: bool = False
    per_channel: bool = True
    # The user may restrict the scales to powers of two, with quantize.power_of_two.
    power_of_two: bool = False
    # Biases are stored as int32. Otherwise they stay float.
    integer_bias: bool = True
    # The uint8 x int8 kernels saturate, so weights are limited: to +-REDUCED_RANGE, or in pairs.
    reduced_range: bool = False
    # The order in which those kernels pair the weights is known, so a limit on each pair will do.
    pairs_weights: bool = False

    # The target has no float kernels at all, so no node is ever left float by choice.
    integers_only: bool = False
    # A float node between integer nodes is cheap, so SmoothQuant and the like may insert a Mul.
    runs_float_nodes: bool = True
    # The Mul that equalization puts before a gate needs no kernel if the gate is a HardSigmoid or
    # runs in float.
    merges_gate_factors: bool = False
    # A Mul by one factor for each channel does not round those factors to 8 bits.
    has_exact_factors: bool = False
    # Attention scores are quantized even after a mask is added to them.
    quantizes_masks: bool = False
    # The runtime can convert integer weights to floats once, while it loads the model.
    unpacks_weights: bool = False
    # Embedding tables, recurrent matrices and other large constants can be stored as integers.
    stores_constants: bool = False
    # The runtime has MatMulNBits, the kernel for weights that are quantized in blocks.
    has_block_kernel: bool = False
    # The writer may rewrite attention and LayerNorm into the forms that run fastest.
    rewrites_floats: bool = False
    # The toolchain can compile a context binary, for export.context_binary.
    compiles_context: bool = False
    # A folder is written with transformers.js's layout and file names, whatever its source has.
    web_layout: bool = False
    # Models with weights only, or in float16, are meant for a GPU. Weights-only layers can then run
    # in float16 too, and every float16 node needs calibrated values that are known to fit.
    has_gpu: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    # Stored plans refer to the target by this name, so never change it.
    name: str
    operators: Operators
    capabilities: Capabilities = field(default_factory=Capabilities)
    times: TimeTable
    # The times of other kinds of hardware on which the target's models must not be slow either.
    other_times: tuple[TimeTable, ...] = ()
    default_goal: Goal = field(default_factory=Goal)
    backend: Backend

    def time_tables(self, options: QuantizeOptions) -> tuple[TimeTable, ...]:
        """The table that quantize.profile names replaces the target's own."""
        path = options.profile_path
        return (TimeTable.load(path),) if path else (self.times, *self.other_times)

    def activation_scheme(self, options: QuantizeOptions, precision: Precision) -> Scheme:
        """If the target mixes 8 and 16 bits, `precision` picks the type. Otherwise `options` do."""
        capabilities, requested = self.capabilities, options.activation_dtype
        dtype = capabilities.activation_dtypes[0]
        if capabilities.int16_dtype:
            dtype = capabilities.int16_dtype if precision == "integer16" else dtype
        elif requested != "auto":
            dtype = requested
        symmetric = capabilities.symmetric_activations or options.activation_symmetric
        return Scheme(dtype, symmetric, power_of_two=options.power_of_two)

    def weight_scheme(
        self, options: QuantizeOptions, can_saturate: bool, has_pairs: bool = False
    ) -> Scheme:
        """`can_saturate` is false if the kernel never saturates, as in a depthwise Conv.

        `has_pairs` is true if the kernel pairs the weights as `core/weight_pairs.py` describes.
        """
        dtype = options.weight_dtype
        if options.has_narrow_weights or dtype == "float8":
            return Scheme(dtype, options.weight_symmetric)
        saturates = self.capabilities.reduced_range and can_saturate and DTYPES[dtype].signed
        can_pair = has_pairs and self.capabilities.pairs_weights and options.weight_symmetric
        largest = REDUCED_RANGE if saturates and not can_pair else FULL_RANGE
        paired = saturates and can_pair
        return Scheme(dtype, options.weight_symmetric, largest, options.power_of_two, paired)

    def float_dtype(self, options: QuantizeOptions) -> FloatType:
        """Return the type of the layers that stay in floating point."""
        is_default = options.float_dtype == "float32" and options.mode in ("auto", "static")
        return self.capabilities.sensitive_dtype if is_default else options.float_dtype

    def static_precisions(self, options: QuantizeOptions) -> list[Precision]:
        """Include integer16 if the target mixes 8 and 16 bits, unless the user asked for 8."""
        allows_16_bits = options.activation_dtype == "auto" or options.has_wide_activations
        if self.capabilities.int16_dtype and allows_16_bits:
            return ["integer", "integer16"]
        return ["integer"]
