"""Run a model with ONNX Runtime's QNN provider, which emulates Qualcomm's NPU (HTP) if need be."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import onnxruntime as ort
import onnxruntime_qnn as qnn

# QNN's numbers for its fixed-point data types.
TYPES = {0x308: "int8", 0x316: "int16", 0x408: "uint8", 0x416: "uint16"}
LAYERS = ("Conv", "MatMul", "FullyConnected")


def load(job: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    ort.disable_telemetry_events()
    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = {
        "backend_path": qnn.get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",
        "dump_json_qnn_graph": "1",
        "json_qnn_graph_dir": "graphs",
    } | job.get("chip", {})
    Path("graphs").mkdir()
    if context := job.get("context"):
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", context)
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(devices, settings)
    session = ort.InferenceSession(job["model"], options, enable_fallback=False)
    fallbacks = {
        node.name: node.op_type
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
        if part.ep_name != qnn.EP_NAME
    }
    return (lambda feed: session.run(None, feed)), {"layers": layers(), "fallbacks": fallbacks}


def layers() -> Counter[str]:
    """Count layers by data type, from QNN's graph dump. Nothing else shows which run in float."""
    dumps = (json.loads(file.read_bytes()) for file in Path("graphs").glob("*.json"))
    return Counter(
        TYPES.get(graph["tensors"][node["output_names"][0]]["data_type"], "float16")
        for graph in (dump["graph"] for dump in dumps if dump.get("graph"))
        for node in graph["nodes"].values()
        if any(kind in node["type"] for kind in LAYERS)
    )
