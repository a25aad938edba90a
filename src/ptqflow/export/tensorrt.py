"""For TensorRT's implicit quantization: the float model, and the range of each activation."""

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
    """The float model as it was measured, with each tensor's largest magnitude in its metadata."""
    model, ranges = calibration.model.clone(), {}
    editor = edit.Editor(model)
    for name, value in edit.values_of(model.graph).items():
        seen = calibration.statistics.get(name)
        if seen is None or seen.non_finite:
            continue
        # ONNX Runtime cuts a line of the cache at its first colon.
        if ":" in name and not (value.is_graph_input() or value.is_graph_output()):
            value.name = editor.fresh(name.replace(":", "_"))
        low, high = choose_range(seen, options.method, SYMMETRIC, options.percentile)
        ranges[edit.name(value)] = max(-low, high)
    model.metadata_props[RANGES_KEY] = json.dumps(ranges)
    return model


def write_tables(folder: Path, model: ir.Model, version: int) -> None:
    """`model` comes from `with_ranges`."""
    ranges = json.loads(model.metadata_props[RANGES_KEY])
    if awkward := [name for name in ranges if ":" in name]:
        log.warning(
            "ONNX Runtime misreads %s in calibration.cache: give it calibration.flatbuffers.",
            listing(awkward),
        )
    save_model(model, folder / "model.onnx")
    scales = (f"{name}: {struct.pack('>f', peak / 127).hex()}" for name, peak in ranges.items())
    text = "\n".join([f"TRT-{version}-EntropyCalibration2", *scales, ""])
    (folder / "calibration.cache").write_text(text, encoding="utf-8", newline="\n")
    (folder / "calibration.flatbuffers").write_bytes(_flat_table(ranges))


def tensorrt_providers(
    model: ModelSource, table: PathLike | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """ONNX Runtime's providers for a Q/DQ model, or for a float one with its calibration table."""
    loaded = load_model(model)
    explicit = is_quantized(loaded)
    if explicit and table is not None:
        raise InputError("A Q/DQ model carries its own scales.\nLeave the table out.")
    options: dict[str, Any] = {"trt_int8_enable": explicit or table is not None}
    # TensorRT 10 builds no layer of a type that is not enabled. Once one is, it may also give it
    # to float32 layers, so only those that the model has are.
    options |= {flag: True for dtype, flag in HALF_FLAGS.items() if _has_type(loaded, dtype)}
    if table is not None:
        path = Path(table).expanduser().absolute()
        if not path.is_file():
            raise InputError(f"{path} does not exist.\nexport.tensorrt_tables writes the tables.")
        ports = map(edit.name, (*loaded.graph.inputs, *loaded.graph.outputs))
        if path.suffix != ".flatbuffers" and (awkward := [name for name in ports if ":" in name]):
            raise InputError(
                f"ONNX Runtime would misread {listing(awkward)} in {path.name}.\n"
                "Give it calibration.flatbuffers."
            )
        options |= {
            "trt_engine_cache_path": str(path.parent),
            "trt_int8_calibration_table_name": path.name,
            "trt_int8_use_native_calibration_table": path.suffix != ".flatbuffers",
        }
    others = [(f"{name}ExecutionProvider", dict[str, Any]()) for name in ("CUDA", "CPU")]
    return [("TensorrtExecutionProvider", options), *others]


def _has_type(model: ir.Model, dtype: ir.DataType) -> bool:
    casts = (node for node in model.graph.all_nodes() if edit.kind(node) == "Cast")
    given = (*model.graph.inputs, *model.graph.initializers.values())
    return dtype in (*(edit.attribute(node, "to") for node in casts), *(v.dtype for v in given))


def _flat_table(ranges: Mapping[str, float]) -> bytes:
    """table TrtTable { dict: [KeyValue]; } and table KeyValue { key: string; value: string; }"""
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
