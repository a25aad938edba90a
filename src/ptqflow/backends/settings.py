"""Refuse settings that contradict the target or each other."""

from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.utils.errors import InputError


def check_settings(target: Target, options: QuantizeOptions) -> None:
    target.backend.check_installed()
    if target.capabilities.integers_only and (options.include or options.exclude):
        raise InputError(
            f"quantize.include and exclude leave nodes in float, which target {target.name} "
            "cannot run.\nUnset them."
        )
    if options.mode == "float" and options.float_dtype == "float32":
        raise InputError(
            "quantize.mode is float and float_dtype is float32, which changes nothing.\n"
            "Set float_dtype to float16 or bfloat16."
        )
    can_mix_bits = "int4" in target.capabilities.weight_dtypes and options.mode == "weights"
    if options.budget_mb and not can_mix_bits:
        raise InputError(
            "quantize.budget_mb mixes 4- and 8-bit weights, which only mode weights on a CPU "
            "target takes.\nSet quantize.mode to auto or weights, and target to x86 or arm64."
        )
    variants = [options, *(options.changed_by([entry]) for entry in options.operators)]
    dtypes = {target.activation_scheme(variant, "integer").dtype for variant in variants}
    if options.format == "qoperator" and len(dtypes) > 1:
        raise InputError(
            "QLinear operators take one activation_dtype for the whole model.\n"
            "Take it out of quantize.operators, or set quantize.format to qdq."
        )
    for variant in variants:
        check_node_settings(target, variant)


def check_node_settings(target: Target, options: QuantizeOptions) -> None:
    """Check the settings of one node, which may combine several entries of quantize.operators."""
    capabilities = target.capabilities
    allowed: dict[str, tuple[object, ...]] = {
        "mode": capabilities.modes,
        "format": capabilities.formats,
        "activation_dtype": ("auto", *capabilities.activation_dtypes),
        "weight_dtype": capabilities.weight_dtypes,
        "float_dtype": capabilities.float_dtypes,
        "weight_symmetric": (True,) if capabilities.symmetric_weights else (True, False),
        "power_of_two": (False, True) if capabilities.power_of_two else (False,),
    }
    for key, choices in allowed.items():
        if (value := getattr(options, key)) not in choices:
            raise InputError(
                f"Target {target.name} cannot take quantize.{key}={str(value).lower()}.\n"
                f"Valid values: {', '.join(map(str, choices)).lower()}."
            )
    dtypes = options.activation_dtype, options.weight_dtype
    if dtypes.count("float8") == 1:
        raise InputError(
            "An FP8 kernel takes float8 on both sides.\n"
            "Set both quantize.activation_dtype and weight_dtype to float8."
        )
    if options.block and options.mode not in ("weights", "float"):
        raise InputError(
            "No integer kernel takes int4 or blocked weights.\n"
            "Set quantize.mode to weights, which computes in float."
        )
    if options.has_wide_activations and options.mode == "dynamic":
        raise InputError(
            "ONNX has dynamic quantization in 8 bits only.\nSet quantize.mode to static."
        )
    if options.format == "qoperator" and options.mode in ("auto", "static"):
        if options.has_wide_activations:
            raise InputError("QLinear operators take 8 bits only.\nSet quantize.format to qdq.")
        if dtypes == ("int8", "uint8"):
            raise InputError(
                "No QLinear kernel multiplies int8 activations by uint8 weights.\n"
                "Use int8 weights, or set quantize.format to qdq."
            )


def check_folded_preprocessing(target: Target) -> None:
    lacks_floats = target.backend.toolchain and not target.capabilities.runs_float_nodes
    if lacks_floats or target.capabilities.integers_only:
        raise InputError(
            f"fold_preprocessing adds float nodes, which target {target.name} cannot take.\n"
            "Unset it, and scale the pixels on the host."
        )
