"""TensorRT-RTX, which builds an engine with no GPU. The engine is not run."""

import importlib
import re
from collections import Counter
from typing import Any

# The first import loads the shared libraries that the second needs.
importlib.import_module("tensorrt_rtx_libs")
trt: Any = importlib.import_module("tensorrt_rtx_bindings")

LAYER = re.compile(r"LayerType: (?:correlation|gemm|deconv\w*), Inputs: .*?Datatype: (\w+)")
TYPES = {"Int8": "int8", "FP8": "float8", "Half": "float16", "Float": "float32"}


def load(job: dict[str, Any]) -> tuple[None, dict[str, Any]]:
    types, errors = list[str](), list[str]()

    class Log(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, text: str) -> None:
            types.extend(LAYER.findall(text))
            errors.extend([text] if int(severity) <= int(trt.ILogger.ERROR) else [])

    builder = trt.Builder(log := Log())
    parser = trt.OnnxParser(network := builder.create_network(0), log)
    if not parser.parse_from_file(job["model"]):
        raise RuntimeError(parser.get_error(0))
    config = builder.create_builder_config()
    # Build for Ada (SM 8.9), the oldest compute capability with FP8.
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if not builder.build_serialized_network(network, config):
        raise RuntimeError(errors[0] if errors else "no engine was built")
    return None, {"layers": Counter(TYPES.get(name, name) for name in types), "fallbacks": {}}
