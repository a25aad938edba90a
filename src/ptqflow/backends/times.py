"""The targets' time tables, in nanoseconds. quantize.profile can name another table.

They are constants, so that a plan never depends on the machine that made it.
"""

from dataclasses import replace
from typing import Any

from ptqflow.core.time_table import RATES, TimeTable

# Each row has the times of two CPUs, a GPU, an NPU and a browser. `TimeTable` explains the rows.
# - The first CPU is an AMD EPYC with AVX2, measured by `ptqflow profile` in ONNX Runtime 1.32.
# - The second is an AMD EPYC with AVX-512 VNNI. It was measured in the same ONNX Runtime, but on
#   fewer probes and with coarser formulas. None marks a rate that has not been measured there.
# - The GPU's are estimates: 3 T multiply-adds a second in float32 and 3.5 times that in int8,
#   memory at 250 GB/s, and conversions mostly fused into their neighbours.
# - The NPU's are estimates: 1 T multiply-adds a second in int8. A float node falls back to a CPU
#   that is 20 times slower, and each conversion moves its tensor between the two.
# - The browser's were fitted by benchmarks/web.py, in onnxruntime-web 1.31 on the first CPU. Its
#   integer depthwise Conv is far slower than the float one.
_RATES: dict[str, tuple[Any, ...]] = {
    "conv_float": (0.0204, 0.0184, 0.00035, 0.02, 0.0909),
    "conv_integer": (0.01, 0.00446, 0.0001, 0.001, 0.0605),
    "conv_weights": (0.0221, 0.0168, 0.00035, 0.02, 0.111),
    "conv_dynamic": (0.0644, 0.0593, 0.0001, 0.02, 0.325),
    "depthwise_float": (0.0239, 0.0268, 0.002, 0.1, 0.107),
    "depthwise_integer": (0.034, 0.0316, 0.001, 0.005, 0.568),
    "depthwise_integer_uneven": (0.0639, 0.0762, 0.001, 0.005, 0.79),
    "depthwise_weights": (0.221, 0.197, 0.002, 0.1, 0.201),
    "depthwise_dynamic": (0.897, 1.07, 0.001, 0.1, 1.44),
    "matmul_float": (0.0212, 0.0187, 0.00035, 0.02, 0.079),
    "matmul_integer": (0.01, 0.00478, 0.0001, 0.001, 0.0269),
    "weight_float": (0.181, 0.173, 0.016, 0.4, 0.206),
    "weight_integer": (0.0397, 0.0393, 0.004, 0.1, 0.41),
    "weight_dequantized_conv": (0.409, 0.274, 0.02, 0.5, 1.17),
    "weight_dequantized_matmul": (2.33, 2.15, 0.02, 0.5, 4.84),
    "output_float": (0.151, 0.0591, 0.016, 0.4, 1.58),
    "output_integer": (0.185, 0.111, 0.004, 0.02, 2.31),
    "output_dynamic": (4.38, 2.87, 0.016, 1.0, 31.7),
    "output_matmul": (0.219, 0.0939, 0.004, 0.02, 1.13),
    "window_float": (0.241, 0.353, 0.0, 0.0, 0.171),
    "window_integer": (2.94, None, 0.0, 0.0, 10.0),
    "arithmetic_float": (0.213, 0.143, 0.016, 0.6, 1.32),
    "arithmetic_integer": (0.257, 0.137, 0.008, 0.03, 3.67),
    "function_float": (0.324, 0.273, 0.016, 1.0, 1.23),
    "function_integer": (0.344, 0.302, 0.008, 0.05, 2.59),
    "copy_float": (0.168, 0.0635, 0.032, 0.4, 0.554),
    "copy_integer": (0.0592, 0.0661, 0.008, 0.02, 0.247),
    "resize_integer": (0.948, 0.909, 0.008, 0.02, 5.11),
    "layout": (0.144, 0.156, 0.002, 0.5, 0.642),
    "quantize": (0.241, 0.0971, 0.004, 1.0, 0.884),
    "dequantize": (0.0955, 0.0904, 0.002, 1.0, 0.453),
    "border_layout": (0.0726, None, 0.002, 0.5, 0.368),
    "measure": (0.358, 0.283, 0.04, 1.5, 1.9),
    "kernel": (1260.0, None, 500.0, 2000.0, 2790.0),
}
# These describe details of ONNX Runtime's CPU kernels, measured with AVX2 and in the browser.
_FINE_RATES: dict[str, tuple[Any, ...]] = {
    "call": (11900.0, 48900.0),
    "conv_float_lone": (0.0237, 0.106),
    "output_plain": (0.24, 1.08),
    "row_integer": (7.56, 17.6),
    "input_integer": (0.0303, 0.126),
    "tap_integer": (0.468, 2.13),
    "pool_float": (0.0344, 0.153),
    "pool_plain": (0.11, 0.012),
    "pool_integer": (0.617, 0.456),
    "gate": (0.535, 2.65),
    "scalar": (0.892, 0.218),
    "transpose": (0.578, 1.56),
    "barrier": (0.249, 1.08),
    "piece": (2.78, 8.77),
    "span": (25.4, 245.0),
}
_AVX2, _VNNI, _GPU, _NPU, _WASM = ({name: row[n] for name, row in _RATES.items()} for n in range(5))
_FINE_AVX2, _FINE_WASM = ({name: row[n] for name, row in _FINE_RATES.items()} for n in range(2))
# Kernels that are the same on both CPUs take about this share of the time on the one with VNNI.
# That gives the rates that were not measured there.
_VNNI_SHARE = 0.8

AVX2_TIMES = TimeTable(**_AVX2, **_FINE_AVX2, channel_block=8, device="a CPU without VNNI")
CPU_TIMES = replace(
    TimeTable(*(_VNNI.get(name) or _VNNI_SHARE * getattr(AVX2_TIMES, name) for name in RATES)),
    # AVX-512 has the registers to keep its units busy with one block of channels.
    conv_float_lone=0.0,
    device="a CPU with VNNI",
)
WASM_TIMES = TimeTable(**_WASM, **_FINE_WASM, channel_block=1, device="WebAssembly")
GPU_TIMES, NPU_TIMES = TimeTable.of_coarse(_GPU), TimeTable.of_coarse(_NPU)


def _with_float_unit(slower: float) -> TimeTable:
    """The times of an NPU that runs float16 itself, `slower` times slower than integers."""
    kinds = "conv depthwise matmul weight output arithmetic function copy".split()
    rates = {f"{kind}_float": slower * getattr(NPU_TIMES, f"{kind}_integer") for kind in kinds}
    rates |= {f"{kind}_weights": rates[f"{kind}_float"] for kind in ("conv", "depthwise")}
    conversions = {"quantize": 0.02, "dequantize": 0.02, "layout": 0, "border_layout": 0}
    return TimeTable.of_coarse(_NPU | rates | conversions)


# These are estimates too. Rockchip rates the RK3588 half as fast in float16 as in int8.
HTP_TIMES = _with_float_unit(slower=4)
RKNN_TIMES = _with_float_unit(slower=2)

# Measured with OpenVINO 2026.5's per-layer counters, on the EPYC with VNNI. OpenVINO keeps
# one memory layout, and fuses each quantizer into the kernel before it, so both cost almost
# nothing. A node that prevents such a fusion is expensive.
_OPENVINO = {
    "conv_integer": 0.005,
    "depthwise_float": 0.06,
    "depthwise_integer": 0.03,
    "depthwise_integer_uneven": 0.03,
    "output_float": 0.25,
    "output_integer": 0.1,
    "output_matmul": 0.1,
    "window_integer": 0.0,
    "arithmetic_integer": 0.6,
    "layout": 0.0,
    "quantize": 0.02,
    "dequantize": 0.02,
    "border_layout": 0.0,
    "kernel": 1450.0,
}
OPENVINO_TIMES = TimeTable.of_coarse(_VNNI | _OPENVINO)
