"""OpenVINO, on this machine's CPU."""

import time
from collections import Counter
from typing import Any

import openvino as ov

LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
TYPES = {"u8": "uint8", "i8": "int8", "f32": "float32", "bf16": "bfloat16"}
# It names no AMX among a CPU's capabilities, and uses AMX only where it has both of these.
WITH_AMX = {"BF16", "FP16"}
WARM_UP_RUNS = 3
# A slow model stops early, once it has had this many runs and seconds.
MIN_RUNS, MAX_SECONDS = 7, 20.0


def compiled(path: str, threads: int) -> Any:
    """Some CPUs would compute in bfloat16 by default, and the float model is the reference."""
    core, settings = ov.Core(), dict[str, Any](INFERENCE_NUM_THREADS=threads)
    # With AMX, that hint makes the fused integer attention of release 2026.5 compute wrongly.
    if not WITH_AMX.issubset(core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")):
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    return core.compile_model(path, "CPU", settings)


def load(job: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    model = compiled(job["model"], job["threads"])
    kernels = (node.get_rt_info() for node in model.get_runtime_model().get_ordered_ops())
    types = (
        kernel["runtimePrecision"].astype(str)
        for kernel in kernels
        if kernel["layerType"].astype(str) in LAYERS
    )
    facts = {"layers": Counter(TYPES.get(name, name) for name in types), "fallbacks": {}}
    return (lambda feed: model(used(model, feed)).to_tuple()), facts


def used(model: Any, feed: dict[str, Any]) -> dict[str, Any]:
    """It drops an input that nothing reads."""
    return {name: feed[name] for port in model.inputs for name in port.names & feed.keys()}


def timer(job: dict[str, Any], feed: dict[str, Any]) -> list[list[float]]:
    """Milliseconds of the float and the quantized model, which take turns."""
    models = [compiled(job[key], job["threads"]) for key in ("float_model", "model")]

    def milliseconds(model: Any) -> float:
        given, start = used(model, feed), time.perf_counter()
        model(given)
        return 1000 * (time.perf_counter() - start)

    pairs, deadline = list[list[float]](), time.perf_counter() + MAX_SECONDS
    while len(pairs) < WARM_UP_RUNS + job["latency_runs"]:
        pairs.append(list(map(milliseconds, models)))
        if len(pairs) >= WARM_UP_RUNS + MIN_RUNS and time.perf_counter() > deadline:
            break
    return pairs[WARM_UP_RUNS:]
