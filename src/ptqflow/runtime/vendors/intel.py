"""OpenVINO, on this machine's CPU."""

import time
from collections import Counter
from typing import Any

import openvino as ov

LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
TYPES = {"u8": "uint8", "i8": "int8", "f32": "float32", "bf16": "bfloat16"}
# A CPU with both capabilities is taken to have AMX. OpenVINO does not report AMX itself.
WITH_AMX = {"BF16", "FP16"}
# The first runs are slow, as they allocate memory and fill caches.
WARM_UP_RUNS = 3
# Timing stops after MAX_SECONDS, but never before MIN_RUNS runs.
MIN_RUNS, MAX_SECONDS = 7, 20.0


def compiled(path: str, threads: int) -> Any:
    """Compile a model in float32. Some CPUs default to bfloat16, too coarse for a reference."""
    core, settings = ov.Core(), dict[str, Any](INFERENCE_NUM_THREADS=threads)
    # Skip the hint on CPUs with AMX, where it breaks OpenVINO 2026.5's fused integer attention.
    if not WITH_AMX.issubset(core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")):
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    return core.compile_model(path, "CPU", settings)


def load(job: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    model = compiled(job["model"], job["threads"])
    kernels = (node.get_rt_info() for node in model.get_runtime_model().get_ordered_ops())
    layers = (kernel for kernel in kernels if kernel["layerType"].astype(str) in LAYERS)
    types = (layer["runtimePrecision"].astype(str) for layer in layers)
    facts = {"layers": Counter(TYPES.get(name, name) for name in types), "fallbacks": {}}
    return (lambda feed: model(used_inputs(model, feed)).to_tuple()), facts


def used_inputs(model: Any, feed: dict[str, Any]) -> dict[str, Any]:
    """Leave out the inputs that nothing reads, which OpenVINO drops from the model."""
    return {name: feed[name] for port in model.inputs for name in port.names & feed.keys()}


def timer(job: dict[str, Any], feed: dict[str, Any]) -> list[list[float]]:
    """Time the float and the quantized model in turns, in milliseconds."""
    models = [compiled(job[key], job["threads"]) for key in ("float_model", "model")]

    def milliseconds(model: Any) -> float:
        inputs, start = used_inputs(model, feed), time.perf_counter()
        model(inputs)
        return 1000 * (time.perf_counter() - start)

    pairs, deadline = list[list[float]](), time.perf_counter() + MAX_SECONDS
    while len(pairs) < WARM_UP_RUNS + job["latency_runs"]:
        pairs.append(list(map(milliseconds, models)))
        if len(pairs) >= WARM_UP_RUNS + MIN_RUNS and time.perf_counter() > deadline:
            break
    return pairs[WARM_UP_RUNS:]
