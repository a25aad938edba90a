"""The settings of one node that contradict its target, or each other."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ptqflow.core.options import QuantizeOptions

if TYPE_CHECKING:
    from ptqflow.backends.target import Target


def conflicts(target: "Target", options: QuantizeOptions) -> Iterator[str]:
    """Each with its cure."""
    allowed: dict[str, tuple[object, ...]] = {
        "mode": target.modes,
        "format": target.formats,
        "activation_dtype": ("auto", *target.activation_dtypes),
        "weight_dtype": target.weight_dtypes,
        "float_dtype": target.float_dtypes,
        "weight_symmetric": target.weight_symmetries,
        "power_of_two": (False, True) if target.power_of_two else (False,),
    }
    for key, choices in allowed.items():
        if (value := getattr(options, key)) not in choices:
            yield (
                f"Target {target.name} cannot take quantize.{key}={str(value).lower()}.\n"
                f"Valid values: {', '.join(map(str, choices)).lower()}."
            )
    if (options.activation_dtype == "float8") != (options.weight_dtype == "float8"):
        yield (
            "An FP8 kernel takes float8 on both sides.\n"
            "Set both quantize.activation_dtype and weight_dtype to float8."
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
