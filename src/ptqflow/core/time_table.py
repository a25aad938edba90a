"""The time table: how long a device takes for each kind of work, and its stored file."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ptqflow.utils.errors import InputError, brief, listing
from ptqflow.utils.files import FORMAT_VERSIONS, write_json

FORMAT = "ptqflow-times"
# The largest rate accepted, in nanoseconds. Over a second per element can only be a typing error.
MAX_RATE = 1e9
CURE = "Correct the time table, or write a new one with `ptqflow profile -o FILE`."


@dataclass(frozen=True)
class TimeTable:
    """Rates in nanoseconds. Their names are the keys of the stored file."""

    # For each multiply-add. The suffix is the precision: `_weights` is a weight-only layer.
    conv_float: float
    conv_integer: float
    conv_weights: float
    conv_dynamic: float
    depthwise_float: float
    depthwise_integer: float
    # Replaces `depthwise_integer` if the number of channels is not a multiple of 16.
    depthwise_integer_uneven: float
    depthwise_weights: float
    depthwise_dynamic: float
    matmul_float: float
    matmul_integer: float
    # For each weight: to read it, and to dequantize it at run time.
    weight_float: float
    weight_integer: float
    weight_dequantized_conv: float
    weight_dequantized_matmul: float
    # For each element of a layer's output. An integer or dynamic MatMul uses `output_matmul`.
    output_float: float
    output_integer: float
    output_dynamic: float
    output_matmul: float
    # For each element that im2col copies, in a float Conv that has no direct kernel.
    window_float: float
    # For each window that im2col copies in an integer Conv, whatever its size.
    window_integer: float
    # For each element of a node between layers: Add or Mul, a function such as Sigmoid, a copy.
    arithmetic_float: float
    arithmetic_integer: float
    function_float: float
    function_integer: float
    copy_float: float
    copy_integer: float
    resize_integer: float
    # For each element that is reordered to or from a float Conv's blocked layout (NCHWc).
    layout: float
    # For each element that is converted between a float node and an integer one.
    quantize: float
    dequantize: float
    # For each element of a feature map that such a conversion also reorders (NHWC to NCHWc).
    border_layout: float
    # For each element of a dynamic layer's input: to find its range, and to quantize it.
    measure: float
    # For each kernel launch.
    kernel: float

    def save(self, path: Path, device: str) -> None:
        header = {"format": FORMAT, "format_version": FORMAT_VERSIONS["times"], "device": device}
        write_json(path, header | {"nanoseconds": asdict(self)})

    @classmethod
    def load(cls, path: Path) -> "TimeTable":
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be read: {brief(error)}\n{CURE}") from error
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise InputError(f"{path} is not a ptqflow time table.\n{CURE}")
        version, known = content.get("format_version"), FORMAT_VERSIONS["times"]
        if isinstance(version, int) and version > known:
            raise InputError(f"{path} is in the newer times format {version}.\nUpgrade ptqflow.")
        rates = content.get("nanoseconds")
        fault = _fault(rates) if version == known else f"its format_version is {version!r}"
        if fault:
            raise InputError(f"{path} cannot be used: {fault}.\n{CURE}")
        return cls(**{name: float(content["nanoseconds"][name]) for name in RATES})


RATES = tuple(field.name for field in fields(TimeTable))


def _fault(rates: Any) -> str | None:
    if not isinstance(rates, dict):
        return "it has no section `nanoseconds`"
    if unknown := [name for name in rates if name not in RATES]:
        return f"there is no rate called {listing(unknown)}"
    if missing := [name for name in RATES if name not in rates]:
        return f"it lacks {listing(missing)}"
    for name, rate in rates.items():
        if type(rate) not in (int, float) or not 0 <= rate <= MAX_RATE:
            return f"{name} is {rate!r:.40}, and must be a number from 0 to {MAX_RATE:g}"
    zeros = [name for name in ("conv_float", "matmul_float") if not rates[name]]
    return f"{listing(zeros)} must be more than 0" if zeros else None
