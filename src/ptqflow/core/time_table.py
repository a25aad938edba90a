"""The time table: how long a device takes for each kind of work, and its stored file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ptqflow.utils.errors import InputError, brief, listing
from ptqflow.utils.files import FORMAT_VERSIONS, write_json

FORMAT = "ptqflow-times"
# The largest rate accepted, in nanoseconds. Over a second per element can only be a typing error.
MAX_RATE = 1e9
CURE = "Correct the time table, or write a new one with `ptqflow profile -o FILE`."

# By what a node is, and then by precision: nanoseconds for each element that it reads or writes.
NodeRates = dict[str, dict[str, float]]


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
    # Arithmetic on one tensor only, such as a Relu, takes half the time.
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
    # For each element of a feature map that such a conversion also transposes, from or to NHWC.
    border_layout: float
    # For each element of a dynamic layer's input: to find its range, and to quantize it.
    measure: float
    # For each kernel launch.
    kernel: float

    # Format 1 lacks the rates from here on.

    # For each run of the model.
    call: float
    # Added for each multiply-add in a float Conv's last block of channels, if it is computed alone.
    conv_float_lone: float
    # For each element of the output of a float Conv that is not in the blocked layout.
    output_plain: float
    # For each row of an integer matrix product, and for each element of its input.
    row_integer: float
    input_integer: float
    # For each pixel in each window of an integer Conv or MaxPool, whatever its channels.
    tap_integer: float
    # For each element of a pool's windows: blocked float, other float, and an integer average.
    pool_float: float
    pool_plain: float
    pool_integer: float
    # For each gate of a recurrent unit in each step.
    gate: float
    # For each element in a kernel without vector code, in a Transpose, and in a fusion barrier.
    scalar: float
    transpose: float
    barrier: float
    # For each piece of memory that is copied on its own, and each span that a broadcast repeats.
    piece: float
    span: float

    # The number of channels in a block of the float Convs' layout: 8 with AVX2, 16 with AVX-512.
    # WebAssembly has no such layout, which 1 stands for.
    channel_block: int = 16
    # The summary names a built-in table by this.
    device: str = field(default="", compare=False)
    # The measured nodes of a user's model. For those, these rates replace the ones above.
    nodes: NodeRates = field(default_factory=dict, hash=False)

    @classmethod
    def of_coarse(cls, rates: Mapping[str, Any]) -> "TimeTable":
        """Complete the rates of format 1. A finer rate is that of similar work, or else 0."""
        return cls(**{name: rates.get(_SIMILAR.get(name, name), 0.0) for name in RATES})

    def save(self, path: Path, device: str) -> None:
        header = {"format": FORMAT, "format_version": FORMAT_VERSIONS["times"], "device": device}
        rates = {name: getattr(self, name) for name in RATES}
        content = {"channel_block": self.channel_block, "nanoseconds": rates, "nodes": self.nodes}
        write_json(path, header | content)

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
        if fault := _fault(content):
            raise InputError(f"{path} cannot be used: {fault}.\n{CURE}")
        rates: dict[str, Any] = {name: float(x) for name, x in content["nanoseconds"].items()}
        if version == 1:
            return cls.of_coarse(rates)
        return cls(**rates, channel_block=content["channel_block"], nodes=content.get("nodes", {}))


RATES = tuple(entry.name for entry in fields(TimeTable) if entry.type is float)
_SIMILAR = {
    "output_plain": "output_float",
    "pool_float": "depthwise_float",
    "pool_plain": "depthwise_float",
    "pool_integer": "depthwise_integer",
    "gate": "function_float",
    "transpose": "copy_float",
}


def _fault(content: dict[str, Any]) -> str | None:
    version, rates = content.get("format_version"), content.get("nanoseconds")
    if version not in (1, 2):
        return f"its format_version is {version!r}"
    if version == 2 and (block := content.get("channel_block")) not in (4, 8, 16):
        return f"channel_block is {block!r:.40}, and must be 4, 8 or 16"
    names = RATES[: RATES.index("call")] if version == 1 else RATES
    if not isinstance(rates, dict):
        return "it has no section `nanoseconds`"
    if unknown := [name for name in rates if name not in names]:
        return f"there is no rate called {listing(unknown)}"
    if missing := [name for name in names if name not in rates]:
        return f"it lacks {listing(missing)}"
    nodes = content.get("nodes", {})
    if not isinstance(nodes, dict) or not all(isinstance(entry, dict) for entry in nodes.values()):
        return "each entry of `nodes` must give rates by precision"
    own = ((f"{key:.60} {name}", x) for key, entry in nodes.items() for name, x in entry.items())
    for name, rate in (*rates.items(), *own):
        if type(rate) not in (int, float) or not 0 <= rate <= MAX_RATE:
            return f"{name} is {rate!r:.40}, and must be a number from 0 to {MAX_RATE:g}"
    zeros = [name for name in ("conv_float", "matmul_float") if not rates[name]]
    return f"{listing(zeros)} must be more than 0" if zeros else None
