"""The targets' time tables, in nanoseconds. quantize.profile can name another table.

They are the same on every host, so that a plan never depends on the machine that made it.
"""

from dataclasses import replace

from ptqflow.core.time_table import TimeTable

# Measured by `ptqflow profile` on one thread of an AMD EPYC with AVX-512 VNNI, in ONNX Runtime
# 1.32. A CPU without VNNI gains less from integers.
CPU_TIMES = TimeTable(
    conv_float=0.0184,
    conv_integer=0.00446,
    conv_weights=0.0168,
    conv_dynamic=0.0593,
    depthwise_float=0.0268,
    depthwise_integer=0.0316,
    depthwise_integer_uneven=0.0762,
    depthwise_weights=0.197,
    depthwise_dynamic=1.07,
    matmul_float=0.0187,
    matmul_integer=0.00478,
    weight_float=0.173,
    weight_integer=0.0393,
    weight_dequantized_conv=0.274,
    weight_dequantized_matmul=2.15,
    output_float=0.0591,
    output_integer=0.111,
    output_dynamic=2.87,
    output_matmul=0.0939,
    window_float=0.353,
    window_integer=31.2,
    arithmetic_float=0.143,
    arithmetic_integer=0.137,
    function_float=0.273,
    function_integer=0.302,
    copy_float=0.0635,
    copy_integer=0.0661,
    resize_integer=0.909,
    layout=0.156,
    quantize=0.0971,
    dequantize=0.0904,
    border_layout=0.127,
    measure=0.283,
    kernel=1450.0,
)

# An estimate, not measured: 3 T multiply-adds a second in float32 and 3.5 times that in int8,
# memory at 250 GB/s, and conversions mostly fused into their neighbours.
GPU_TIMES = TimeTable(
    conv_float=0.00035,
    conv_integer=0.0001,
    conv_weights=0.00035,
    conv_dynamic=0.0001,
    depthwise_float=0.002,
    depthwise_integer=0.001,
    depthwise_integer_uneven=0.001,
    depthwise_weights=0.002,
    depthwise_dynamic=0.001,
    matmul_float=0.00035,
    matmul_integer=0.0001,
    weight_float=0.016,
    weight_integer=0.004,
    weight_dequantized_conv=0.02,
    weight_dequantized_matmul=0.02,
    output_float=0.016,
    output_integer=0.004,
    output_dynamic=0.016,
    output_matmul=0.004,
    window_float=0.0,
    window_integer=0.0,
    arithmetic_float=0.016,
    arithmetic_integer=0.008,
    function_float=0.016,
    function_integer=0.008,
    copy_float=0.032,
    copy_integer=0.008,
    resize_integer=0.008,
    quantize=0.004,
    dequantize=0.002,
    layout=0.002,
    border_layout=0.002,
    measure=0.04,
    kernel=500.0,
)

# An estimate, not measured: 1 T multiply-adds a second in int8. A float node falls back to a CPU
# that is 20 times slower, and each conversion moves its tensor between the two.
NPU_TIMES = TimeTable(
    conv_float=0.02,
    conv_integer=0.001,
    conv_weights=0.02,
    conv_dynamic=0.02,
    depthwise_float=0.1,
    depthwise_integer=0.005,
    depthwise_integer_uneven=0.005,
    depthwise_weights=0.1,
    depthwise_dynamic=0.1,
    matmul_float=0.02,
    matmul_integer=0.001,
    weight_float=0.4,
    weight_integer=0.1,
    weight_dequantized_conv=0.5,
    weight_dequantized_matmul=0.5,
    output_float=0.4,
    output_integer=0.02,
    output_dynamic=1.0,
    output_matmul=0.02,
    window_float=0.0,
    window_integer=0.0,
    arithmetic_float=0.6,
    arithmetic_integer=0.03,
    function_float=1.0,
    function_integer=0.05,
    copy_float=0.4,
    copy_integer=0.02,
    resize_integer=0.02,
    quantize=1.0,
    dequantize=1.0,
    layout=0.5,
    border_layout=0.5,
    measure=1.5,
    kernel=2000.0,
)


def _with_float_unit(slower: float) -> TimeTable:
    """Give the generic NPU a float16 unit. A conversion is then just one pass over its tensor."""
    kinds = "conv depthwise matmul weight output arithmetic function copy".split()
    rates = {f"{kind}_float": slower * getattr(NPU_TIMES, f"{kind}_integer") for kind in kinds}
    rates |= {f"{kind}_weights": rates[f"{kind}_float"] for kind in ("conv", "depthwise")}
    return replace(NPU_TIMES, **rates, quantize=0.02, dequantize=0.02, layout=0, border_layout=0)


# These are estimates too. Rockchip rates the RK3588 half as fast in float16 as in int8.
HTP_TIMES = _with_float_unit(slower=4)
RKNN_TIMES = _with_float_unit(slower=2)

# From OpenVINO 2026.5's per-layer counters, on the CPU above. It keeps one layout throughout, and
# fuses each quantizer into the kernel before it. A node that prevents such a fusion is expensive.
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
