"""Serialize tensors and their operators as a .tflite file, with LiteRT's own schema."""

from collections.abc import Iterable, Mapping
from typing import Any

import flatbuffers
import numpy as np

from ptqflow.backends.litert.tensors import Tensor

SIGNATURE = "serving_default"
# TFLite Micro reads weights in place, and its vector kernels need them aligned to 16 bytes.
ALIGNMENT = 16
# An operator's version tells an older runtime whether it has the kernel. Most operators got their
# int8 kernel in version 2. `_version` has those that depend on the options.
VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 3} | dict.fromkeys(
    ("HARD_SWISH", "PRELU", "QUANTIZE", "RELU_N1_TO_1", "RESHAPE"), 1
)
# An operator's table of options has its name, as ArgMaxOptions for ARG_MAX, except for these.
TABLES = {"AVERAGE_POOL_2D": "POOL_2D", "MAX_POOL_2D": "POOL_2D", "BATCH_MATMUL": "BATCH_MAT_MUL"}
TABLES |= dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN"), "REDUCER")


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    def CreateNumpyVector(self, array: np.ndarray) -> Any:
        if array.dtype == np.uint8:  # Only the buffers of constants have this type.
            self.Prep(ALIGNMENT, array.nbytes)
        return super().CreateNumpyVector(array)


def needed_for(outputs: Iterable[Tensor]) -> list[Tensor]:
    """List the outputs and all that they are computed from, in running order."""
    needed, pending = set(), list(outputs)
    while pending:
        if (tensor := pending.pop()) not in needed:
            needed.add(tensor)
            pending += tensor.inputs
    return sorted(needed, key=lambda tensor: tensor.serial)


def serialize(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
    from ai_edge_litert import schema_py_generated as schema

    ports = {tensor: name for name, tensor in (*inputs.items(), *outputs.items())}
    index = {tensor: number for number, tensor in enumerate(needed_for(ports))}
    graph = schema.SubGraphT([], [*map(index.get, inputs.values())], [], [], "main")
    graph.outputs = [index[tensor] for tensor in outputs.values()]
    # Buffer 0 is the empty one, for all tensors that are not constant.
    buffers, codes, taken = [schema.BufferT()], dict[tuple[str, int], int](), set(ports.values())
    for tensor, number in index.items():
        name = tensor.name or tensor.operator.lower() or "constant"
        while name in taken:
            name += f"_{number}"
        taken.add(name)
        kind = getattr(schema.TensorType, tensor.dtype.upper())
        entry = schema.TensorT(list(tensor.shape), kind, 0, ports.get(tensor, name), hasRank=True)
        graph.tensors.append(entry)
        if tensor.grid:
            scale = tensor.grid.scale
            entry.quantization = schema.QuantizationParametersT(
                scale=scale.ravel(),
                zeroPoint=np.full(scale.size, tensor.grid.zero_point, np.int64),
                quantizedDimension=int(np.argmax(scale.shape or [0])),
            )
        if tensor.values is not None:
            entry.buffer = len(buffers)
            buffers.append(schema.BufferT(np.frombuffer(tensor.values.tobytes(), np.uint8)))
        elif tensor.operator:
            code = codes.setdefault((tensor.operator, _version(tensor)), len(codes))
            operator = schema.OperatorT(code, [index[x] for x in tensor.inputs], [number])
            table = (
                TABLES.get(tensor.operator, tensor.operator).title().replace("_", "") + "Options"
            )
            if hasattr(schema.BuiltinOptions, table) and tensor.operator != "RESHAPE":
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
                operator.builtinOptions = getattr(schema, f"{table}T")(**tensor.options)
            graph.operators.append(operator)

    model = schema.ModelT(3, [], [graph], "Written by ptqflow", buffers)
    for name, version in codes:
        code = getattr(schema.BuiltinOperator, name)
        # Older runtimes read the code from a field of one byte.
        model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), None, version, code))
    maps = ([schema.TensorMapT(n, index[t]) for n, t in side.items()] for side in (inputs, outputs))
    model.signatureDefs = [schema.SignatureDefT(*maps, SIGNATURE)]
    builder = _AligningBuilder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _version(y: Tensor) -> int:
    x, options = y.inputs[0], y.options
    if y.operator == "CONV_2D" and x.shape[3] != y.inputs[1].shape[3]:
        return 6  # Groups.
    if y.operator == "MUL" and x.grid and y.inputs[1].grid and y.grid:
        return 3 if x.grid.scale * y.inputs[1].grid.scale >= y.grid.scale else 2
    if len(x.shape) > 4 and y.operator in ("PAD", "PADV2", "STRIDED_SLICE", "TRANSPOSE", "SLICE"):
        return 5 if y.operator == "SLICE" else 4
    if options.get("halfPixelCenters") or options.get("alignCorners"):
        return 3
    return VERSIONS.get(y.operator, 2)
