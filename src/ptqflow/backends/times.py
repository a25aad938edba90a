"""The targets' time tables, in nanoseconds. quantize.profile can name another table.

They are constants, so that a plan never depends on the machine that made it.
"""

from dataclasses import replace

from ptqflow.core.time_table import TimeTable

# Each row has the times of a CPU, a GPU and an NPU. `TimeTable` says what each row measures.
# - The CPU's were measured by `ptqflow profile` on one thread of an AMD EPYC with AVX-512 VNNI, in
#   ONNX Runtime 1.32. A CPU without VNNI gains less from integers.
# - The GPU's are estimates: 3 T multiply-adds a second in float32 and 3.5 times that in int8,
#   memory at 250 GB/s, and conversions mostly fused into their neighbours.
# - The NPU's are estimates: 1 T multiply-adds a second in int8. A float node falls back to a CPU
#   that is 20 times slower, and each conversion moves its tensor between the two.
_RATES = {
    "conv_float": (0.0184, 0.00035, 0.02),
    "conv_integer": (0.00446, 0.0001, 0.001),
    "conv_weights": (0.0168, 0.00035, 0.02),
    "conv_dynamic": (0.0593, 0.0001, 0.02),
    "depthwise_float": (0.0268, 0.002, 0.1),
    "depthwise_integer": (0.0316, 0.001, 0.005),
    "depthwise_integer_uneven": (0.0762, 0.001, 0.005),
    "depthwise_weights": (0.197, 0.002, 0.1),
    "depthwise_dynamic": (1.07, 0.001, 0.1),
    "matmul_float": (0.0187, 0.00035, 0.02),
    "matmul_integer": (0.00478, 0.0001, 0.001),
    "weight_float": (0.173, 0.016, 0.4),
    "weight_integer": (0.0393, 0.004, 0.1),
    "weight_dequantized_conv": (0.274, 0.02, 0.5),
    "weight_dequantized_matmul": (2.15, 0.02, 0.5),
    "output_float": (0.0591, 0.016, 0.4),
    "output_integer": (0.111, 0.004, 0.02),
    "output_dynamic": (2.87, 0.016, 1.0),
    "output_matmul": (0.0939, 0.004, 0.02),
    "window_float": (0.353, 0.0, 0.0),
    "window_integer": (31.2, 0.0, 0.0),
    "arithmetic_float": (0.143, 0.016, 0.6),
    "arithmetic_integer": (0.137, 0.008, 0.03),
    "function_float": (0.273, 0.016, 1.0),
    "function_integer": (0.302, 0.008, 0.05),
    "copy_float": (0.0635, 0.032, 0.4),
    "copy_integer": (0.0661, 0.008, 0.02),
    "resize_integer": (0.909, 0.008, 0.02),
    "layout": (0.156, 0.002, 0.5),
    "quantize": (0.0971, 0.004, 1.0),
    "dequantize": (0.0904, 0.002, 1.0),
    "border_layout": (0.127, 0.002, 0.5),
    "measure": (0.283, 0.04, 1.5),
    "kernel": (1450.0, 500.0, 2000.0),
}
CPU_TIMES = TimeTable(**{name: cpu for name, (cpu, _, _) in _RATES.items()})
GPU_TIMES = TimeTable(**{name: gpu for name, (_, gpu, _) in _RATES.items()})
NPU_TIMES = TimeTable(**{name: npu for name, (_, _, npu) in _RATES.items()})


def _with_float_unit(slower: float) -> TimeTable:
    """The times of an NPU that runs float16 itself, `slower` times slower than integers."""
    kinds = "conv depthwise matmul weight output arithmetic function copy".split()
    rates = {f"{kind}_float": slower * getattr(NPU_TIMES, f"{kind}_integer") for kind in kinds}
    rates |= {f"{kind}_weights": rates[f"{kind}_float"] for kind in ("conv", "depthwise")}
    return replace(NPU_TIMES, **rates, quantize=0.02, dequantize=0.02, layout=0, border_layout=0)


# These are estimates too. Rockchip rates the RK3588 half as fast in float16 as in int8.
HTP_TIMES = _with_float_unit(slower=4)
RKNN_TIMES = _with_float_unit(slower=2)

# Measured with OpenVINO 2026.5's per-layer counters, on the same AMD EPYC. OpenVINO keeps one
# memory layout, and fuses each quantizer into the kernel before it, so both cost almost nothing.
# A node that prevents such a fusion is expensive.
OPENVINO_TIMES = replace(
    CPU_TIMES,
    conv_integer=0.005,
    depthwise_float=0.06,
    depthwise_integer=0.03,
    depthwise_integer_uneven=0.03,
    output_float=0.25,
    output_integer=0.1,
    output_matmul=0.1,
    window_integer=0.0,
    arithmetic_integer=0.6,
    layout=0.0,
    quantize=0.02,
    dequantize=0.02,
    border_layout=0.0,
)
