"""Facts about this machine's CPU, and about what ONNX Runtime makes of a model on it."""

import errno
import functools
import os
import platform
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ptqflow.runtime.session import Session
from ptqflow.utils.errors import InputError
from ptqflow.utils.temporary import temporary_folder

_PROBE = """
<ir_version: 8, opset_import: ["" : 13]>
probe (uint8[8, 32] x, int8[32, 32] w) => (int32[8, 32] y) { y = MatMulInteger(x, w) }
"""


@functools.cache
def saturates() -> bool:
    """Whether pairs of uint8 x int8 products overflow 16 bits here, as on x86 without VNNI."""
    feed = {"x": np.full((8, 32), 255, np.uint8), "w": np.full((32, 32), 127, np.int8)}
    return bool((Session(ir.from_onnx_text(_PROBE)).run(feed)["y"] != 32 * 255 * 127).any())


def architecture() -> str:
    machine = platform.machine().lower()
    return {"x86_64": "x86", "amd64": "x86", "aarch64": "arm64"}.get(machine, machine)


def name() -> str:
    return platform.node()


def kind() -> str:
    """A key for machines whose speed-ups are comparable. A container's host name is not stable."""
    return f"{cpu_name()}, {architecture()}{', saturating' * saturates()}"


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def optimized_operators(model: ir.Model | Path) -> Counter[str]:
    """The operators that the CPU provider runs once it has optimized the model."""
    with temporary_folder() as folder:
        path = folder / "optimized.onnx"
        try:
            Session(model, save_optimized=path)
        except InputError as error:
            # ONNX Runtime reports a failed write as a load error. If the model loads without
            # writing, then the write failed.
            Session(model)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        graph = onnx.load(path, load_external_data=False).graph
    return Counter(_operators(graph))


def _operators(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        yield from (kind for entry in node.attribute for kind in _operators(entry.g))
