"""Quantize one model with one tool, in a process of its own, and print its time and memory.

Usage: python -m benchmarks.tools TOOL FLOAT.onnx SAMPLES OUT.onnx
"""

import functools
import json
import logging
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

import ptqflow
from ptqflow.data.samples import Arrays, Samples

Tool = Callable[[Path, list[Arrays], Path], None]
FORMATS: dict[str, dict[str, Any]] = {
    "qoperator": {"format": "qoperator"},
    "int8": {"activation_dtype": "int8"},
    "int16": {"activation_dtype": "int16"},
    "dynamic": {"mode": "dynamic", "format": "qoperator"},
    "w8": {"mode": "weights", "block_size": 32},
    "w4": {"mode": "weights", "weight_dtype": "int4"},
    "w4-nearest": {"mode": "weights", "weight_dtype": "int4", "effort": "fast"},
    "float16": {"mode": "float", "float_dtype": "float16"},
    "bfloat16": {"mode": "float", "float_dtype": "bfloat16"},
    "tensorrt": {"target": "tensorrt"},
    "npu": {"target": "npu"},
    "npu-power-of-two": {"target": "npu", "power_of_two": True},
}
UNSCALED = {"equalize": "none", "smooth": "none"}


def with_ptqflow(source: Path, feeds: list[Arrays], out: Path, **options: Any) -> None:
    ptqflow.quantize(source, feeds, min_sqnr_db=None, **options).export(out, force_overwrite=True)


def with_onnxruntime(source: Path, feeds: list[Arrays], out: Path, variant: str) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter(feeds), None)

    seven_bits = {"per_channel": True, "reduce_range": True}
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        onnx.save(at_opset_13(source), raised := Path(folder, "raised.onnx"))
        quantization.quant_pre_process(raised, prepared, skip_symbolic_shape=True)
        if variant == "dynamic":
            quantization.quantize_dynamic(prepared, out, ["MatMul", "Gemm"], **seven_bits)
        elif variant in ("tuned", "vnni"):
            weights = seven_bits | {"reduce_range": variant == "tuned"}
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                prepared, out, Reader(), activation_type=unsigned, **weights
            )
        else:
            quantization.quantize_static(prepared, out, Reader())


def with_nncf(source: Path, feeds: list[Arrays], out: Path, tuned: bool) -> None:
    os.environ["NNCF_CI"] = "1"  # Switches NNCF's telemetry off.
    import nncf

    model, options = at_opset_13(source), {}
    kinds = [node.op_type for node in model.graph.node]
    if kinds.count("MatMul") > kinds.count("Conv"):
        options["model_type"] = nncf.ModelType.TRANSFORMER
    if tuned:
        advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
        options |= {"preset": nncf.QuantizationPreset.MIXED, "advanced_parameters": advanced}
    onnx.save(nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), **options), out)


def at_opset_13(source: Path) -> onnx.ModelProto:
    model = onnx.load(source)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    return model if opset >= 13 else onnx.version_converter.convert_version(model, 13)


TOOLS: dict[str, Tool] = {
    "ptqflow": with_ptqflow,
    "ptqflow-fast": functools.partial(with_ptqflow, effort="fast"),
    "ptqflow-best": functools.partial(with_ptqflow, effort="best"),
    "ptqflow-vnni": functools.partial(with_ptqflow, target="x86-vnni"),
    "ptqflow-minmax": functools.partial(with_ptqflow, effort="fast", method="minmax", **UNSCALED),
    "ptqflow-unscaled": functools.partial(with_ptqflow, **UNSCALED),
    "ptqflow-nearest": functools.partial(with_ptqflow, rounding="nearest"),
    **{f"ptqflow-{name}": functools.partial(with_ptqflow, **o) for name, o in FORMATS.items()},
    "ort-default": functools.partial(with_onnxruntime, variant="default"),
    "ort-tuned": functools.partial(with_onnxruntime, variant="tuned"),
    "ort-vnni": functools.partial(with_onnxruntime, variant="vnni"),
    "ort-dynamic": functools.partial(with_onnxruntime, variant="dynamic"),
    "nncf": functools.partial(with_nncf, tuned=False),
    "nncf-tuned": functools.partial(with_nncf, tuned=True),
}


def peak_gb() -> float:
    """The peak memory. On Linux, ru_maxrss starts at the parent's size, so read VmHWM instead."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def main() -> None:
    tool, (source, samples, out) = sys.argv[1], map(Path, sys.argv[2:])
    feeds = [batch.feed for batch in Samples.open(samples)]
    logging.disable(logging.WARNING)
    start = time.perf_counter()
    TOOLS[tool](source, feeds, out)
    print(json.dumps({"seconds": time.perf_counter() - start, "peak_gb": peak_gb()}))


if __name__ == "__main__":
    main()
