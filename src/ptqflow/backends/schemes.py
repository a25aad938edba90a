"""The types that a target's capabilities and the user's settings lead to."""

from dataclasses import replace

from ptqflow.backends.target import Target
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.options import FloatType, QuantizeOptions
from ptqflow.core.plan import Precision
from ptqflow.core.quant_params import Scheme

# The largest quantized weight. Without VNNI, x86 sums two products with a uint8 in 16 bits:
# 2 * 255 * 64 fits, and 2 * 255 * 65 does not.
REDUCED_RANGE = 64
FULL_RANGE = 127


def requested_scheme(target: Target, options: QuantizeOptions) -> Scheme:
    """Return the activations' scheme that the settings ask for, with `auto` resolved."""
    capabilities, requested = target.capabilities, options.activation_dtype
    dtype = capabilities.activation_dtypes[0] if requested == "auto" else requested
    symmetric = capabilities.symmetric_activations or options.activation_symmetric
    return Scheme(dtype, symmetric, power_of_two=options.power_of_two)


def activation_scheme(target: Target, options: QuantizeOptions, precision: Precision) -> Scheme:
    """Return a node's scheme. On a target that mixes 8 and 16 bits, its precision sets the type."""
    scheme, capabilities = requested_scheme(target, options), target.capabilities
    if capabilities.int16_dtype is None:
        return scheme
    if precision == "integer16":
        return replace(scheme, dtype=capabilities.int16_dtype)
    return replace(scheme, dtype=capabilities.activation_dtypes[0])


def weight_scheme(target: Target, options: QuantizeOptions, can_saturate: bool) -> Scheme:
    """`can_saturate` is false for kernels that are safe anywhere, such as depthwise Convs."""
    dtype = options.weight_dtype
    if options.has_narrow_weights or dtype == "float8":
        return Scheme(dtype, options.weight_symmetric)
    saturates = target.capabilities.reduced_range and can_saturate and DTYPES[dtype].signed
    largest = REDUCED_RANGE if saturates else FULL_RANGE
    return Scheme(dtype, options.weight_symmetric, largest, options.power_of_two)


def float_dtype(target: Target, options: QuantizeOptions) -> FloatType:
    """Return the type of the layers that stay in floating point."""
    is_default = options.float_dtype == "float32" and options.mode in ("auto", "static")
    return target.capabilities.sensitive_dtype if is_default else options.float_dtype


def static_precisions(target: Target, options: QuantizeOptions) -> list[Precision]:
    """16 bits are offered if the target mixes them in, unless the user names an 8-bit type."""
    allows_16_bits = options.activation_dtype == "auto" or options.has_wide_activations
    if target.capabilities.int16_dtype and allows_16_bits:
        return ["integer", "integer16"]
    return ["integer"]
