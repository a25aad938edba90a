"""Export for TensorRT's implicit quantization: the float model, and each activation's range."""

import json
import logging
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import onnx_ir as ir

from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.quant_params import Scheme
from ptqflow.core.ranges import choose_range
from ptqflow.graph import edit
from ptqflow.graph.files import ModelSource, load_model, save_model
from ptqflow.graph.roles import is_quantized
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import PathLike

log = logging.getLogger(__name__)

RANGES_KEY = "ptqflow.tensorrt_ranges"
SYMMETRIC = Scheme("int8", symmetric=True)
HALF_FLAGS = {ir.DataType.FLOAT16: "trt_fp16_enable", ir.DataType.BFLOAT16: "trt_bf16_enable"}


def with_ranges(calibration: Calibration, options: QuantizeOptions) -> ir.Model:
    """Return the calibrated float model, with each tensor's symmetric range in its metadata."""
    model, ranges = calibration.model.clone(), {}
    editor = edit.Editor(model)
    for name, value in edit.values_of(model.graph).items():
        statistics = calibration.statistics.get(name)
        if statistics is None or statistics.non_finite:
            continue
        # Rename a tensor such as "conv:0", since ONNX Runtime ends a name in calibration.cache at
        # its first colon.
        if ":" in name and not (value.is_graph_input() or value.is_graph_output()):
            value.name = editor.fresh(name.replace(":", "_"))
        low, high = choose_range(statistics, options.method, SYMMETRIC, options.percentile)
        ranges[edit.name(value)] = max(-low, high)
    model.metadata_props[RANGES_KEY] = json.dumps(ranges)
    return model


def write_tables(folder: Path, model: ir.Model, version: int) -> None:
    """Save a model from `with_ranges`, and its ranges in TensorRT's and ONNX Runtime's formats."""
    ranges = json.loads(model.metadata_props[RANGES_KEY])
    if names := listing(name for name in ranges if ":" in name):
        log.warning("ONNX Runtime misreads %s in calibration.cache: use the .flatbuffers.", names)
    save_model(model, folder / "model.onnx")
    # TensorRT's cache has each int8 scale as the hex digits of a big-endian float32.
    scales = (f"{name}: {struct.pack('>f', peak / 127).hex()}" for name, peak in ranges.items())
    text = "\n".join([f"TRT-{version}-EntropyCalibration2", *scales, ""])
    (folder / "calibration.cache").write_text(text, encoding="utf-8", newline="\n")
    (folder / "calibration.flatbuffers").write_bytes(_flatbuffers_table(ranges))


def tensorrt_providers(
    model: ModelSource, table: PathLike | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """Return the `providers` argument that makes an ONNX Runtime session run `model` in TensorRT.

    `model` is a Q/DQ model, or a float model whose calibration `table` the export wrote.
    """
    loaded = load_model(model)
    graph, has_qdq = loaded.graph, is_quantized(loaded)
    if has_qdq and table is not None:
        raise InputError("A Q/DQ model carries its own scales.\nLeave the table out.")
    options: dict[str, Any] = {"trt_int8_enable": has_qdq or table is not None}
    # TensorRT 10 needs a flag to build float16 or bfloat16 layers. Set the flag only if the model
    # has that type, since the flag also lets TensorRT lower the precision of float32 layers.
    casts = (node for node in graph.all_nodes() if edit.kind(node) == "Cast")
    dtypes = {value.dtype for value in (*graph.inputs, *graph.initializers.values())}
    dtypes |= {edit.attribute(node, "to") for node in casts}
    options |= {flag: True for dtype, flag in HALF_FLAGS.items() if dtype in dtypes}
    if table is not None:
        path = Path(table).expanduser().absolute()
        if not path.is_file():
            raise InputError(f"{path} does not exist.\nexport.tensorrt_tables writes the tables.")
        ports = map(edit.name, (*graph.inputs, *graph.outputs))
        is_cache, misread = path.suffix != ".flatbuffers", listing(n for n in ports if ":" in n)
        if is_cache and misread:
            raise InputError(f"ONNX Runtime misreads {misread}.\nGive it calibration.flatbuffers.")
        options |= {
            "trt_engine_cache_path": str(path.parent),
            "trt_int8_calibration_table_name": path.name,
            "trt_int8_use_native_calibration_table": is_cache,
        }
    others = [(f"{name}ExecutionProvider", dict[str, Any]()) for name in ("CUDA", "CPU")]
    return [("TensorrtExecutionProvider", options), *others]


def _flatbuffers_table(ranges: Mapping[str, float]) -> bytes:
    """Encode the ranges in ONNX Runtime's schema: a vector of (key, value) string pairs."""
    builder, entries = flatbuffers.Builder(), []

    def table(*fields: int) -> int:
        builder.StartObject(len(fields))
        for slot, field in enumerate(fields):
            builder.PrependUOffsetTRelativeSlot(slot, field, 0)
        return int(builder.EndObject())

    for name in sorted(ranges):
        entries.append(table(builder.CreateString(name), builder.CreateString(repr(ranges[name]))))
    builder.StartVector(4, len(entries), 4)
    for entry in reversed(entries):
        builder.PrependUOffsetTRelative(entry)
    builder.Finish(table(builder.EndVector()))
    return bytes(builder.Output())
